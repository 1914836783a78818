"""Decides which ops share a kernel. `passes/fusion.py` runs the steps and rewrites the module."""
