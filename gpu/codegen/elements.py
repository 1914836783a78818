"""Emits the code that computes one element of any instruction in a fusion."""

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import Computation, Instruction, UnsupportedError
from ...ir.ops.elementwise import is_elementwise
from ...ir.registry import registrar
from ...ir.types import ElementType
from ...ir.values import flatten
from ..analysis.indexing import LONGEST_TEXT, Index, Indices, delinearize, linearize
from ..analysis.maps import MOVES, Read
from ..analysis.tiling import FusionRegion
from .code import Code
from .kernel import KernelBuilder
from .scalars import ctype

Emitter = Callable[["Elements", Instruction, Indices], Any]
"""Gives the name of a C++ value, or a tuple of them for a tuple-shaped instruction."""

EMITTERS: dict[str, Emitter] = {}

PAIRED: dict[str, Callable[[Code, Instruction, list[list[str]]], list[str] | None]] = {}
"""Given each operand's values in two lanes, an op's own, if one instruction can give both."""

emits, emits_pairs = registrar(EMITTERS), registrar(PAIRED)
_PLAIN_MOVES = ("broadcast", "transpose", "slice", "reverse")


def unsupported(op: Instruction, reason: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"gpu cannot compile %{op.name} ({op.opcode}){reason and ': ' + reason}", op.location
    )


class Elements:
    """A computation being emitted. Its parameters are the kernel's inputs, unless `bound`."""

    def __init__(self, kernel: KernelBuilder, bound: dict[Instruction, Any] | None = None) -> None:
        self.kernel, self.code = kernel, kernel.code
        self.bound = bound or {}

    @staticmethod
    def of_fusion(fusion: Computation) -> "Elements":
        return Elements(
            KernelBuilder([p.shape for p in fusion.parameters], fusion.root.shape.leaves())
        )

    def at(self, op: Instruction, index: Indices = ()) -> Any:
        if op in self.bound:
            return self.bound[op]
        key = (self, op, index)
        if (known := self.code.recall(key)) is not None:
            return known
        if op.opcode == "parameter":
            value = self.kernel.load(op.attr("number"), linearize(index, op.shape.dims))
        elif op.opcode in EMITTERS:
            value = EMITTERS[op.opcode](self, op, index)
        else:
            raise unsupported(op, "it has no kernel at this point")
        return self.code.remember(key, value)

    def index_of(self, op: Instruction, position: Index) -> Indices:
        if len(position.text) > LONGEST_TEXT:
            position = self.code.index(position.text, position.low, position.high)
        return delinearize(position, op.shape.leaves()[0].dims)

    def at_position(self, op: Instruction, position: Index) -> Any:
        """The element at a row-major position."""
        return self.at(op, self.index_of(op, position))

    def read(self, read: Read) -> Any:
        return self.at(read.operand, read.index)

    def start(self, read: Read, limit: int) -> Index:
        """An offset from memory, clamped to [0, limit]."""
        element = read.operand.shape.type
        sign = "s" if element.kind == "signed" else "u"
        wide = f"{sign}{64 if element.bits == 64 or limit >> 31 else 32}"
        clamped = f"min(max({wide}({self.read(read)}), {wide}(0)), {wide}({limit}))"
        return self.code.index(clamped, 0, limit)

    def let(self, element: ElementType, expression: str) -> str:
        return self.code.let(ctype(element), expression)

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        """Inline a computation of scalars."""
        frame = Elements(self.kernel, dict(zip(computation.parameters, arguments, strict=True)))
        for op in computation.instructions:
            if all(leaf.is_scalar for leaf in op.shape.leaves()):
                frame.at(op)
        return frame.at(computation.root)

    def combine(self, reducer: Computation, left: Sequence[str], right: Sequence[str]) -> list[str]:
        return flatten(self.call(reducer, [*left, *right]))

    def variables(
        self, types: Sequence[ElementType], initial: Sequence[str] | None = None
    ) -> list[str]:
        return [
            self.code.variable(ctype(t), v)
            for t, v in zip(types, initial or ["{}"] * len(types), strict=True)
        ]

    def current(self, variables: Sequence[str]) -> list[str]:
        return [self.code.read("auto", variable) for variable in variables]

    def store(
        self,
        region: FusionRegion,
        output: Instruction,
        positions: Sequence[Index],
        lanes: Sequence[Any],
    ) -> None:
        """Store the values that one of a fusion's outputs has at some positions."""
        earlier = region.outputs[: region.outputs.index(output)]
        first = sum(len(op.shape.leaves()) for op in earlier)
        for number, values in enumerate(zip(*map(flatten, lanes), strict=True), first):
            self.kernel.store_lanes(number, positions, values)

    def compute_and_store(
        self, region: FusionRegion, runs: Sequence[tuple[Instruction, Sequence[Index]]]
    ) -> None:
        """Every load comes before any store, so that the kernel can work in place."""
        for op in dict.fromkeys(op for op, _ in runs):  # Lanes pair up across runs of one.
            lanes = [position for own, positions in runs if own is op for position in positions]
            at_positions(op, [self] * len(lanes), lanes)
        values = [[self.at_position(op, p) for p in positions] for op, positions in runs]
        for (op, positions), lanes in zip(runs, values, strict=True):
            self.store(region, op, positions, lanes)

    def store_epilogue(
        self, fusion: Computation, hero: Instruction, values: Sequence[str], position: Index
    ) -> None:
        """Finish and store the element of the fusion's result that follows from one of its
        hero's.
        """
        frame = Elements(self.kernel, {hero: hero.shape.nest(values)})
        for number, value in enumerate(flatten(frame.at_position(fusion.root, position))):
            self.kernel.store(number, position, value)


Lane = tuple[Elements, Indices]


def _sources(op: Instruction, lane: Lane) -> list[tuple[Instruction, Indices]]:
    e, index = lane
    if op.opcode == "reshape":
        return [(op.operands[0], e.index_of(op.operands[0], linearize(index, op.shape.dims)))]
    if op.opcode in _PLAIN_MOVES:
        return [(read.operand, read.index) for read in MOVES[op.opcode](op, index, e)]
    return [(x, index if x.shape.dims else ()) for x in op.operands] if is_elementwise(op) else []


def _pair(op: Instruction, lanes: Sequence[Lane]) -> None:
    frames, code = [e for e, _ in lanes], lanes[0][0].code
    if lanes[0] == lanes[1] or any(op in e.bound or code.recall((e, op, i)) for e, i in lanes):
        return
    operands = []
    for (x, low), (_, high) in zip(*(_sources(op, lane) for lane in lanes), strict=True):
        operands.append(together(x, list(zip(frames, (low, high), strict=True))))
    if op.opcode in PAIRED and operands and (values := PAIRED[op.opcode](code, op, operands)):
        for (e, index), value in zip(lanes, values, strict=True):
            code.remember((e, op, index), value)


def together(op: Instruction, lanes: Sequence[Lane]) -> list[Any]:
    """An op's value in each lane. Neighbouring lanes share the instructions that work on pairs."""
    for first in range(0, len(lanes) - 1, 2):
        _pair(op, lanes[first : first + 2])
    return [e.at(op, index) for e, index in lanes]


def at_positions(
    op: Instruction, frames: Sequence[Elements], positions: Sequence[Index]
) -> list[Any]:
    return together(op, [(e, e.index_of(op, p)) for e, p in zip(frames, positions, strict=True)])
