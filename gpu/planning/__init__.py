"""Schedules a fused module, and gives it kernels and buffers."""
