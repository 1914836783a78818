"""Edits of a module, and the analyses that they need."""
