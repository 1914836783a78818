"""PTX text as a typed program."""
