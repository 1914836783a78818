"""Turns the evidence on a result into a verdict."""
