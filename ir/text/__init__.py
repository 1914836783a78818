"""HLO text: its parser and its printer."""

from . import parser, printer

# Importing them is what lets a module be printed and pickled.
__all__ = ["parser", "printer"]
