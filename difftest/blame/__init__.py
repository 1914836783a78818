"""Names what a wrong result is due to, and puts a verdict into words."""
