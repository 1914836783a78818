"""Says whether two programs are the same function, and how accurate each is."""
