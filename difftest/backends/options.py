"""Backend options as they are written on a command line."""

import shlex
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


def parse_backend(text: str) -> tuple[str, dict[str, Any]]:
    """A backend's name with options of its own after it, as in `xla python=../old`."""
    try:
        name, *pairs = shlex.split(text.replace("\\", "\\\\"))  # Paths on Windows have these.
    except ValueError:
        raise InputError(f"write a backend as 'NAME [OPTION=VALUE …]', not {text!r}") from None
    return name, parse_options(pairs)
