"""Judges a backend's results, and says what is to blame for a wrong one."""
