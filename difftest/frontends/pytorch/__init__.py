"""Turns a PyTorch module or function into a module, by recording the ATen ops of one call."""
