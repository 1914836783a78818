"""Measures the GPU compiler: its plans anywhere, counters on the simulator, times on a GPU."""
