"""Our C kernels for CPUs. They are optional, and compiled for this very processor when first needed."""
