"""The GPU kernels. Every module but `support` imports Triton, so others import them only once it is known to be there.

Sums are in float32, and a float32 product never uses TF32. A size that varies from pass to pass is kept out of a
kernel's specialisation, so that serving compiles nothing. Capitals mark what is fixed at compile time.
"""
