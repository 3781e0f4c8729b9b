"""The CPU back end: kernels that are written in Numba, compiled with LLVM and run on torch's threads."""
