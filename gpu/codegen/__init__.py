"""Builds CUDA source, and compiles it with NVRTC."""
