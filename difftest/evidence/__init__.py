"""The ways to prove or refute an array of a result."""
