"""Tables of functions by opcode."""

from collections.abc import Callable
from typing import TypeVar

_Entry = TypeVar("_Entry")


def registrar(table: dict[str, _Entry]) -> Callable[[str], Callable[[_Entry], _Entry]]:
    """Make a decorator that enters a function in `table` under opcodes separated by spaces."""

    def for_opcodes(opcodes: str) -> Callable[[_Entry], _Entry]:
        def register(entry: _Entry) -> _Entry:
            table.update(dict.fromkeys(opcodes.split(), entry))
            return entry

        return register

    return for_opcodes
