"""The one way from a module to a verdict."""
