"""Finds modules in files, in folders and on standard input."""

import os
import re
from collections import Counter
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
from .mlir import MlirFile
from .pasted import Piece, pieces
from .snapshots import Snapshot
from .strings import parse_piece

_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_DUMPED = re.compile(r"(^|[/.])module_\d+\.")
"""XLA names each file or folder of a dump after its module's number."""
_MOST_NAMES_SHOWN = 8


class Source(NamedTuple):
    """A module that has been found but not parsed, so that a bad one need not stop the rest."""

    name: str
    """A path, with `#2` or `#name` for one of a file's several modules, as `ir.load` takes it."""
    load: Callable[..., Module]
    """Parses the module. Like `ir.load`, it may be given arguments that fix symbolic sizes."""
    snapshot: Callable[[Module], Snapshot | None] = lambda _: None
    """Takes the loaded module, and reads the run that the file records, if there is one."""


def _fail(error: HloError, _: Arguments = None) -> NoReturn:
    raise error


def _parse(piece: Piece, file: str, arguments: Arguments = None) -> Module:
    module = parse_piece(piece, file)
    if arguments is not None and any(p.shape.totals.is_unbounded for p in module.entry.parameters):
        return jax_bridge.refined(module, file, arguments)
    return module


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


class _Choice(NamedTuple):
    """One of the modules of a file."""

    name: str | None
    line: int
    load: Callable[..., Module]
    is_function: bool = False
    is_listed: bool = True
    """A function that another calls is taken only when it is asked for by name."""


def _functions(source: str | bytes, file: str, line: int = 1) -> list[_Choice]:
    """Each function of MLIR is a module of its own."""
    load = partial(jax_bridge.from_stablehlo, source, file, first_line=line)
    try:
        functions = MlirFile(source, file, line).functions
    except HloError as error:
        return [_Choice(None, line, partial(_fail, error))]
    if not any(function.is_entry for function in functions):
        return [_Choice(None, line, load)]
    return [
        _Choice(function.name, line, partial(load, entry=n), True, function.is_entry)
        for n, function in enumerate(functions)
    ]


def _choices(data: bytes, file: str) -> Iterator[_Choice]:
    if data.startswith(MLIR_BYTECODE):
        yield from _functions(data, file)
        return
    for piece in pieces(module_text(data, file)):
        if piece.is_mlir:
            yield from _functions(piece.text, file, piece.line)
        else:
            yield _Choice(piece.name, piece.line, partial(_parse, piece, file))


def _chosen(
    choices: list[_Choice], path: str, name: str, wanted: str | None, only_one: bool
) -> list[Source]:
    listed = [choice for choice in choices if choice.is_listed]
    numbers = {choice: str(n) for n, choice in enumerate(listed, 1)}
    counts = Counter(choice.name for choice in choices)
    menu = _listed([f"#{n} {choice.name or ''}".strip() for choice, n in numbers.items()])

    def label(choice: _Choice) -> str | None:
        is_named = choice.is_function and counts[choice.name] == 1
        return choice.name if is_named else numbers.get(choice, choice.name)

    if wanted is not None:
        chosen = [choice for choice in choices if wanted in (numbers.get(choice), choice.name)]
    else:
        mains = [choice for choice in listed if choice.is_function and choice.name == "main"]
        has_main = only_one and len(mains) == 1 == len({choice.line for choice in listed})
        chosen = mains if has_main else listed
    if not chosen:
        raise InputError(f"{name} has no module #{wanted}; it has {menu}")
    if only_one and len(chosen) > 1:
        first, second = chosen[:2]
        advice = f"choose one, as in {path}#{label(second)}, from {menu}"
        if first.line == second.line:
            raise ParseError(f"{name} has several public functions and no @main; {advice}")
        raise ParseError(f"a second module starts here; {advice}", Location(name, second.line, 1))
    return [
        Source(name if listed == [choice] else f"{name}#{label(choice)}", choice.load)
        for choice in chosen
    ]


def _in_file(path: str, only_one: bool = False) -> list[Source]:
    wanted = None
    if "#" in path and not os.path.lexists(path):
        file, _, choice = path.rpartition("#")
        if file == STANDARD_INPUT or os.path.isfile(file):
            path, wanted = file, choice
    data, name = read_bytes(path), shown_name(path)
    if is_exported(data):
        return [Source(name, partial(jax_bridge.from_exported, data, name))]
    if is_proto(data) and not data.startswith(MLIR_BYTECODE):
        snapshot = partial(jax_bridge.snapshot_in_proto, data, name)
        return [Source(name, partial(jax_bridge.from_proto, data, name), snapshot)]
    return _chosen(list(_choices(data, name)), path, name, wanted, only_one)


def _holds_hlo(path: Path) -> bool:
    """A dump has reports in `.txt` files too, and may have each module as text and as a proto."""
    name = _COMPRESSED.sub("", path.name)
    if name.endswith(".pb") and "snapshot." in name:
        return True
    if name.endswith(".hlo.pb"):
        twin = name.removesuffix(".hlo.pb") + ".txt"
        return not any(path.with_name(twin + suffix).exists() for suffix in ("", ".gz"))
    if name.endswith(".txt") and not name.endswith((".hlo.txt", "_optimizations.txt")):
        try:
            start = read_text(path)[:4096]
        except HloError:  # A file that cannot be read may be a module, and must be reported.
            return True
        return re.search(r"^\W*HloModule\s", start, re.M) is not None
    return name.endswith((".hlo", ".txt"))


def _in_folder(folder: Path) -> list[str]:
    visible = (p for p in folder.rglob("*") if "/." not in f"/{p.relative_to(folder).as_posix()}")
    files = sorted(filter(Path.is_file, visible))
    hlo = list(filter(_holds_hlo, files))
    mlir = [x for x in files if _COMPRESSED.sub("", x.name).endswith((".mlir", ".mlirbc"))]
    # The MLIR in a dump holds its kernels, or repeats a module that is there as HLO.
    dumped = {x for x in mlir if hlo and _DUMPED.search(x.relative_to(folder).as_posix())}
    found = sorted({*hlo, *mlir} - dumped)
    if not found:
        raise InputError(f"there is no module in the folder {folder}")
    protect_input(*found)
    return list(map(str, found))


def _path(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"expected the path of a file or a folder, not a {type(given).__name__}")
    return os.fspath(given)


def find_modules(*paths: str | os.PathLike[str]) -> Iterator[Source]:
    """Find each module in these files and folders, where `-` is standard input.

    Errors in a module are raised only when it is loaded.
    """
    for path in map(_path, paths):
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
    file = _path(path)
    if file != STANDARD_INPUT and os.path.isdir(file):
        files = _in_folder(Path(file))
        if len(files) > 1:
            names = _listed([os.path.relpath(found, file) for found in files])
            raise InputError(f"{file} holds {len(files):,} modules; choose one of {names}")
        file = files[0]
    return _in_file(file, only_one=True)[0]
