"""Finds the cause of a wrong result, and puts a verdict into words."""
