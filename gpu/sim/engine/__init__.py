"""Executes a typed program, and emits events that say what it does."""
