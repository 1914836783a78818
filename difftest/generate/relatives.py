"""Second operands that are related to the first, since that is when a rewrite can apply."""

from collections import Counter
from collections.abc import Callable

from ...ir import Instruction
from ...ir.ops.elementwise import BINARY_KINDS, ELEMENTWISE, UNARY_KINDS
from .choices import grouped
from .draft import Draft, ancestors
from .swarm import siblings

_REPEATABLE = ELEMENTWISE | frozenset(
    """broadcast reshape transpose reverse slice pad concatenate reduce reduce-window dot
    convolution gather dynamic-slice dynamic-update-slice bitcast-convert""".split()
)


@grouped
def applied(d: Draft, opcode: str, x: Instruction) -> Instruction | None:
    """Applies an elementwise op to `x`, and to a notable value if the op takes two operands."""
    kinds = UNARY_KINDS.get(opcode) or BINARY_KINDS.get(opcode, "")
    if x.shape.type.kind not in kinds or len(siblings(opcode, x.shape.type)) < 2:
        return None
    if opcode in UNARY_KINDS:
        return d.b.op(opcode, x)
    return d.b.op(opcode, *[x, d.splat(x.shape)][:: -1 if d.chance(0.25) else 1])


def computed(d: Draft, x: Instruction) -> Instruction:
    """Returns `x`, or an op on it if it is an input, since only a computed buffer is reused."""
    opcodes = list(filter(d.allows, ["add", "subtract", "negate", "not"]))
    if x.opcode not in ("parameter", "constant") or not opcodes:
        return x
    return applied(d, d.pick(opcodes), x) or x


def _ancestor(d: Draft, x: Instruction) -> Instruction | None:
    alike = [other for other in ancestors(x) if other.shape == x.shape]
    return d.pick(alike) if alike else None


def _variation(d: Draft, x: Instruction) -> Instruction | None:
    x = _ancestor(d, x) or x
    near = [name for family in d.swarm.families for name in family if name in ELEMENTWISE]
    counts = Counter([*near, "negate", "not", "abs", "add", "multiply"])
    weights = {name: counts[name] for name in (*UNARY_KINDS, *BINARY_KINDS) if d.allows(name)}
    return applied(d, d.weighted(weights), x) if weights else None


def _echo(d: Draft, x: Instruction) -> Instruction | None:
    """Repeats the op that made `x`, with one operand changed."""
    if x.opcode not in _REPEATABLE or any(operand.shape.dynamic for operand in x.operands):
        return None
    operands = list(x.operands)
    is_free = x.opcode in ELEMENTWISE or x.opcode in ("dot", "convolution", "pad")
    changed = d.below(len(operands)) if is_free else 0
    operands[changed] = d.like(operands[changed].shape)
    if x.opcode == "compare" and d.chance(0.6):
        direction = d.pick(["EQ", "NE", "LT", "LE", "GT", "GE"])
        return d.b.copy(x, operands if d.chance(0.6) else x.operands, direction=direction)
    return d.b.copy(x, operands)


def _mirror(d: Draft, x: Instruction) -> Instruction | None:
    """Reorders the elements of `x`, so that one array is read in two ways at once."""
    dims, order = x.shape.dims, d.shuffled(range(x.shape.rank))
    if d.allows("transpose") and order != sorted(order) and tuple(dims[n] for n in order) == dims:
        return d.b.transpose(x, order)
    return d.b.op("reverse", x, dimensions=order[:1]) if dims and d.allows("reverse") else None


_HABITS: dict[Callable[[Draft, Instruction], Instruction | None], int] = {
    lambda *_: None: 54,
    lambda _, x: x: 7,
    _ancestor: 14,
    _variation: 7,
    _echo: 14,
    _mirror: 4,
}


@grouped
def partner(d: Draft, x: Instruction) -> Instruction:
    """Draws a value shaped like `x`: often `x` itself, its source, or a value made alike."""
    return d.weighted(_HABITS)(d, x) or d.like(x.shape)
