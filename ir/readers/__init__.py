"""Finds modules in files, logs, MLIR, protos and JAX functions."""
