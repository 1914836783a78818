"""Parses HLO text that may have a log, Markdown or odd spaces around it."""

from ..errors import InputError, Location, ParseError
from ..module import Module
from ..text.parser import SECOND_MODULE, parse_module
from .pasted import Piece, pieces


def parse(text: str, file: str = "<string>") -> Module:
    """Read HLO text. `file` is the name that errors give."""
    if not isinstance(text, str):
        raise InputError(f"ir.parse takes a str, not a {type(text).__name__}; ir.load reads a file")
    first, *others = pieces(text)
    if others:
        raise ParseError(SECOND_MODULE, Location(file, others[0].line, 1))
    return parse_piece(first, file)


def parse_piece(piece: Piece, file: str) -> Module:
    try:
        return parse_module(piece.text, file, piece.line)
    except ParseError as error:
        raise ParseError(error.message + piece.likely_cause, error.location) from None
