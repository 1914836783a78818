"""Decides what the evidence on a result comes to."""
