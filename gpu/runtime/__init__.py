"""Runs an executable on devices. It knows nothing of the compiler."""
