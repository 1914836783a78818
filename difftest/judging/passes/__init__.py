"""Finds the first of a compiler's passes that changes what a module means."""
