"""Runs hand-written Triton kernels on the PTX simulator, with no GPU."""
