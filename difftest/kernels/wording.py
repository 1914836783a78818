"""Turns the simulator's report, in bytes and PTX, into one about tensors and lines of Python."""

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...gpu import sim
from .records import Fault, FaultyAccess, SimulatedLaunch

_LIBRARIES = ("torch", "triton", "hlocheck", "contextlib")
_MASK_POSITIONS = {"load": 1, "store": 2} | {
    f"atomic_{name}": 2 for name in "add max min and or xor xchg".split()
}


class TensorFacts(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int
    is_part: bool
    """Whether it is a view of some of a larger storage."""


def calling_line() -> str:
    """The innermost line on the stack that is the user's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _mask_at(file: str, line: int) -> str | None:
    """The mask of the access on a line. It is empty if there is none, and None if not plain."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:
        return None
    masks = set()
    for node in nodes:
        if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0):
            position = _MASK_POSITIONS.get(getattr(node.func, "attr", ""))
            is_descriptor = node.args and isinstance(node.args[0], ast.List)
            if position is not None and not is_descriptor:
                given = [x.value for x in node.keywords if x.arg == "mask"] + node.args[position:]
                masks.add(ast.unparse(given[0]) if given else "")
    if len(masks) != 1:
        return None
    mask = masks.pop()
    assignments = [
        x
        for x in nodes
        if isinstance(x, ast.Assign) and x.lineno < line and ast.unparse(x.targets[0]) == mask
    ]
    return ast.unparse(max(assignments, key=lambda x: x.lineno)) if assignments else mask


class FaultWording:
    """`files` maps the paths in the PTX to the true ones, where Triton's cache has mixed them."""

    def __init__(
        self,
        launch: SimulatedLaunch,
        tensors: Mapping[str, TensorFacts],
        files: Mapping[str, str],
        blocks_in_program: int,
    ) -> None:
        self._launch, self._tensors, self._files = launch, tensors, files
        self._blocks_in_program = blocks_in_program

    def _frames(self, place: sim.PtxPlace | None) -> Iterator[tuple[str, int]]:
        """The user's lines, innermost first."""
        own = os.path.dirname(sys.modules["triton"].__file__ or "") + os.sep
        source = place and place.source
        while source:
            if source.line and not source.file.startswith(own):
                yield self._files.get(source.file, source.file), source.line
            source = source.inlined_at

    def source(self, place: sim.PtxPlace | None) -> str | None:
        return next((f"{file}:{line}" for file, line in self._frames(place)), None)

    def _quoted(self, place: sim.PtxPlace | None) -> list[str]:
        return [
            f"    {'called from' if n else 'at'} {file}:{line}: "
            f"{linecache.getline(file, line).strip()}"
            for n, (file, line) in enumerate(self._frames(place))
        ] or [f"    in the PTX of {place}"] * bool(place)

    def _access(self, touch: sim.Touch) -> FaultyAccess:
        program = np.unravel_index(touch.block // self._blocks_in_program, self._launch.grid, "F")
        facts = self._tensors.get(touch.region)
        name = "shared memory" if touch.region.startswith("shared variable") else touch.region
        element = touch.byte // facts.element_size if facts else None
        block = tuple(map(int, program))
        return FaultyAccess(
            touch.verb, self.source(touch.place), block, touch.thread, name, element
        )

    def _told(self, touch: sim.Touch, check: str) -> str:
        access, facts = self._access(touch), self._tensors.get(touch.region)
        what = f"byte {touch.byte} of {access.tensor}"
        if facts and access.element is not None:
            what = f"element {access.element} of {access.tensor}"
            dense = np.cumprod([1, *facts.shape[:0:-1]])[::-1]
            if len(facts.shape) > 1 and check != "bounds" and (dense == facts.strides).all():
                index = np.unravel_index(access.element, facts.shape)
                what += f", which is {[int(n) for n in index]}"
        return f"  thread {access.thread} of block {access.block} {access.verb} {what}"

    def _why_outside(self, touch: sim.Touch, facts: TensorFacts) -> Iterator[str]:
        last = sum((n - 1) * step for n, step in zip(facts.shape, facts.strides, strict=True))
        ending = f"its last element is {last}" if all(facts.shape) else "it has no elements"
        layout = f"shape {list(facts.shape)} and strides {list(facts.strides)}"
        yield f"{touch.region} has {layout}, so {ending}"
        mask = next((_mask_at(*frame) for frame in self._frames(touch.place)), None)
        if mask:
            yield f"the mask `{mask}` lets this element through"
        elif mask is not None:
            uneven = (
                f", and {size} is not a multiple of {name}={value}"
                for name, value in self._launch.settings.items()
                if name.isupper() and type(value) is int and value > 1 and not value & value - 1
                for size in reversed(facts.shape)
                if size % value
            )
            yield f"the access has no mask{next(uneven, '')}"
        if facts.is_part:
            yield "it is a view; if the kernel is meant to reach beyond it, pass the whole tensor"

    def _advice(self, error: sim.SanitizerError) -> Iterator[str]:
        own, *others = error.touches
        facts = self._tensors.get(own.region)
        if error.check == "bounds" and facts:
            yield from self._why_outside(own, facts)
        elif error.check == "uninitialised" and facts:
            yield "nothing has written that element since `torch.empty`, and its value is used"
        elif error.check != "race" or not facts:
            yield error.message
        elif others and others[0].block == own.block:
            yield "no barrier, such as `tl.debug_barrier()`, lies between the two"
        else:
            yield (
                "nothing orders these blocks; that takes a barrier and a releasing atomic in one, "
                "and an acquiring atomic that sees it in the other"
            )

    def fault(self, error: sim.SanitizerError) -> Fault:
        lines = [f"{error.check}: in the kernel {self._launch.kernel}"]
        for touch in error.touches:
            lines += [self._told(touch, error.check), *self._quoted(touch.place)]
        if error.touches:
            lines += [f"  {x}" for x in self._advice(error)]
        else:
            lines += [f"  {error.message}", *self._quoted(error.place)]
        lines.append(f"  the launch: {self._launch}")
        accesses = tuple(map(self._access, error.touches))
        source = self.source(error.place)
        return Fault(error.check, self._launch.kernel, source, "\n".join(lines), accesses)
