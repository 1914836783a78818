"""Backend options as they are written on a command line."""

from collections.abc import Iterable
from typing import Any

from ...ir import InputError

_TRUTH = {"true": True, "false": False}


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"write NAME=VALUE, not {pair!r}")
        words = {"true": True, "false": False}
        options[name.replace("-", "_")] = (
            int(text) if text.isdecimal() else words.get(text.lower(), text)
        )
    return options
