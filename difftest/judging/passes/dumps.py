"""Reads a folder of XLA's dumps as the stages of each module, by the names of the files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....ir import HloError, InputError, Module, load, verify
from ....ir.readers.contents import read_bytes
from ....ir.values import elided_constant_error

_NAME = re.compile(
    r"(?P<module>(?:.*\.)?module_\d+(?:\..*?)??)\."
    r"(?:(?P<first>before_optimizations)|(?P<last>[^.]*(?:\.\d+_[^.]*)?after_optimizations)"
    r"|(?P<step>\d{4,})\.(?P<pipeline>[^.]+)\.(?:after_(?P<after>.+)\.before_.+?|(?P<within>.+?)))"
    r"\.(?P<form>txt|hlo\.pb)(?:\.gz)?"
)
_START = "pipeline-start"


class Stage(NamedTuple):
    """A module at one point of its compilation, as one dumped file holds it."""

    file: Path
    made_by: str | None
    """The pass that made this stage, if the file names show it."""
    is_midway: bool = False
    """The pass has not finished, so the module need not make sense yet."""

    def load(self) -> Module:
        text = read_bytes(str(self.file))
        # XLA prints the entry last, and what precedes it would pass for a whole module.
        if b"entry_computation_layout=" in text and b"ENTRY" not in text:
            raise InputError(f"{self.file} was cut short: it has no ENTRY computation")
        module = load(self.file)
        twin = self.file.with_name(re.sub(r"\.txt(\.gz)?$", ".hlo.pb", self.file.name))
        if elided_constant_error(module) and twin != self.file and twin.exists():
            with suppress(HloError):  # Only jaxlib can read a proto.
                module = load(twin)
        verify(module)
        return module


def _enclosing_pass(later: Sequence[re.Match[str]]) -> str | None:
    """Return the pass inside which a nested pipeline runs.

    XLA dumps that pass only when it ends.
    """
    started = set()
    for name in later:
        if name["after"] == _START:
            started.add(name["pipeline"])
        elif name["after"] and name["pipeline"] not in started:
            return None if name["after"] in started else name["after"]
    return None


def _stages(files: dict[int, tuple[Path, re.Match[str]]]) -> Iterator[Stage]:
    paths, names = zip(*(files[step] for step in sorted(files)), strict=True)
    inside = None
    for n, (path, name) in enumerate(zip(paths, names, strict=True)):
        if name["after"] == _START:
            inside = inside or _enclosing_pass(names[n:])
        elif name["after"] == inside:
            inside = None
        during = inside or (name["within"] and name["pipeline"])
        own = None if name["after"] == _START else name["after"]
        yield Stage(path, during or own, bool(during))


def dumped_modules(folder: Path) -> dict[str, list[Stage]]:
    """Return each module's stages, in order."""
    groups: dict[str, dict[int, tuple[Path, re.Match[str]]]] = defaultdict(dict)
    # If a stage has both a proto and text, the text sorts later and so replaces the proto.
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        if (name := _NAME.fullmatch(path.name)) and not path.name.startswith("."):
            step = -1 if name["first"] else 1 << 62 if name["last"] else int(name["step"])
            groups[path.with_name(name["module"]).relative_to(folder).as_posix()][step] = path, name
    if not groups:
        raise InputError(
            f"{folder} holds no dump of XLA's; make one with "
            f"XLA_FLAGS='--xla_dump_to={folder} --xla_dump_hlo_pass_re=.* "
            "--xla_dump_large_constants'"
        )
    return {module: list(_stages(files)) for module, files in groups.items()}


def what_is_missing(stages: Sequence[Stage]) -> str:
    """Say why these stages are not a whole compilation, or return an empty string."""
    first, last = (_NAME.fullmatch(stage.file.name) for stage in (stages[0], stages[-1]))
    if not (last and last["last"]):
        return (
            f"the dump was cut short: it ends with {stages[-1].file.name}, and has no "
            "after_optimizations file"
        )
    if not (first and first["first"]):
        return "the dump has no before_optimizations file, so its first passes cannot be judged"
    return ""


def changing(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Drop the stages that equal the one before them, but always keep the last stage of a pass."""
    before, was_midway = None, False
    for stage in stages:
        try:
            contents = read_bytes(str(stage.file))
        except HloError:
            contents = object()  # Loading the stage will report what is wrong.
        if contents != before or (was_midway and not stage.is_midway):
            yield stage
            before, was_midway = contents, stage.is_midway
