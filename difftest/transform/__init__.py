"""Edits of a module, and what they need to know of it."""
