"""Turns the functions of frameworks into modules."""
