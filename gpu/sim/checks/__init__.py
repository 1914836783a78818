"""The checks, each of which subscribes to the engine's events."""
