"""Finds modules in files, in folders and on standard input."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..errors import HloError, InputError, Location, ParseError
from ..module import Module
from ..outputs import protect_input
from . import jax_bridge
from .contents import (
    MLIR_BYTECODE,
    STANDARD_INPUT,
    is_exported,
    is_proto,
    module_text,
    read_bytes,
    read_text,
    shown_name,
)
from .jax_bridge import Arguments
from .pasted import Piece, pieces
from .strings import parse_piece

_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_MOST_NAMES_SHOWN = 8


class Source(NamedTuple):
    """A module that has been found but not parsed, so that a bad one need not stop the rest."""

    name: str
    """A path, with `#2` for the second of a file's modules. `load` takes it."""
    load: Callable[..., Module]
    """It may be given the arguments, as `load` may."""


def _fail(error: HloError, _: Arguments = None) -> NoReturn:
    raise error


def _parse(piece: Piece, file: str, arguments: Arguments = None) -> Module:
    if piece.is_mlir:
        return jax_bridge.from_stablehlo(piece.text, file, arguments, piece.line)
    module = parse_piece(piece, file)
    if arguments is not None and any(p.shape.totals.is_unbounded for p in module.entry.parameters):
        return jax_bridge.refined(module, file, arguments)
    return module


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _menu(found: list[Piece]) -> str:
    return _listed([f"#{n} {piece.name or ''}".strip() for n, piece in enumerate(found, 1)])


def _in_file(path: str, only_one: bool = False) -> list[Source]:
    wanted = None
    if "#" in path and not os.path.lexists(path):
        file, _, choice = path.rpartition("#")
        if file == STANDARD_INPUT or os.path.isfile(file):
            path, wanted = file, choice
    data, name = read_bytes(path), shown_name(path)
    if data.startswith(MLIR_BYTECODE):
        return [Source(name, partial(jax_bridge.from_stablehlo, data, name))]
    if is_exported(data):
        return [Source(name, partial(jax_bridge.from_exported, data, name))]
    if is_proto(data):
        return [Source(name, lambda _=None: jax_bridge.from_proto(data, name))]
    found = pieces(module_text(data, name))
    chosen = [
        (n, piece)
        for n, piece in enumerate(found, 1)
        if wanted is None or wanted in (str(n), piece.name)
    ]
    if not chosen:
        raise InputError(f"{name} has no module #{wanted}; it has {_menu(found)}")
    if only_one and len(chosen) > 1:
        number, second = chosen[1]
        raise ParseError(
            f"a second module starts here; choose one, as in {path}#{number}, from {_menu(found)}",
            Location(name, second.line, 1),
        )
    return [
        Source(f"{name}#{n}" if len(found) > 1 else name, partial(_parse, piece, name))
        for n, piece in chosen
    ]


def _holds_hlo(path: Path) -> bool:
    """A dump has reports in `.txt` files too, and may have each module as text and as a proto."""
    name = _COMPRESSED.sub("", path.name)
    if name.endswith(".hlo.pb"):
        twin = name.removesuffix(".hlo.pb") + ".txt"
        return not any(path.with_name(twin + suffix).exists() for suffix in ("", ".gz"))
    if name.endswith(".txt") and not name.endswith((".hlo.txt", "_optimizations.txt")):
        try:
            start = read_text(path)[:4096]
        except HloError:  # What cannot be read may be a module, and must be reported.
            return True
        return re.search(r"^\W*HloModule\s", start, re.M) is not None
    return name.endswith((".hlo", ".txt"))


def _in_folder(folder: Path) -> list[str]:
    visible = (p for p in folder.rglob("*") if "/." not in f"/{p.relative_to(folder).as_posix()}")
    files = sorted(filter(Path.is_file, visible))
    # The MLIR in a dump is of its kernels, so MLIR counts only where there is no HLO.
    found = list(filter(_holds_hlo, files)) or [
        path for path in files if _COMPRESSED.sub("", path.name).endswith((".mlir", ".mlirbc"))
    ]
    if not found:
        raise InputError(f"there is no module in the folder {folder}")
    protect_input(*found)
    return list(map(str, found))


def find_modules(*paths: str | os.PathLike[str]) -> Iterator[Source]:
    """Each module in these files and folders; `-` is standard input. Errors wait for `load`."""
    for path in (os.fspath(given) for given in paths):
        try:
            if path != STANDARD_INPUT and os.path.isdir(path):
                found = find_modules(*_in_folder(Path(path)))
            else:
                found = _in_file(path)
        except HloError as error:
            found = [Source(shown_name(path), partial(_fail, error))]
        yield from found


def load(path: str | os.PathLike[str], arguments: Arguments = None) -> Module:
    """Read the one module in a file or a folder. `docs/files.md` lists the formats.

    Symbolic sizes are taken from `arguments`, of which only the shapes are read.
    """
    return only_module(path).load(arguments)


def only_module(path: str | os.PathLike[str]) -> Source:
    file = os.fspath(path)
    if file != STANDARD_INPUT and os.path.isdir(file):
        files = _in_folder(Path(file))
        if len(files) > 1:
            names = _listed([os.path.relpath(found, file) for found in files])
            raise InputError(f"{file} holds {len(files):,} modules; choose one of {names}")
        file = files[0]
    return _in_file(file, only_one=True)[0]
