"""Says where a program makes its NaNs and loses its accuracy."""
