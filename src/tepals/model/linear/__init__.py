"""Matrix products: the kernels, plain and quantised, and the autotuner that picks one."""
