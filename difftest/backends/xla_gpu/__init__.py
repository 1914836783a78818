"""XLA:GPU with no GPU: its CUDA plugin compiles in a worker, and the simulator runs the result."""

from .backend import XlaGpuBackend

__all__ = ["XlaGpuBackend"]
