"""Names what a module exercises, for coverage and for steering."""

from collections.abc import Iterable, Iterator

from ...ir import Instruction, Shape, WindowDim
from ...ir.attributes import DEFAULTS
from ...ir.ops import RULES
from ...ir.ops.collective import HAS_GLOBAL_IDS

Feature = tuple[str, str]
"""A kind of thing and one such thing, such as `("opcodes", "add")`."""

_SIZE_CLASSES = (1 << 21, 32768, 8192, 1024, 32)
_NAMED_VALUES = frozenset(
    "direction type fft_type transpose_a algorithm distribution custom_call_target largest".split()
)
_PLUMBING = frozenset(["parameter", "constant", "tuple", "get-tuple-element"])


def _group_mode(op: Instruction) -> str:
    if "channel_id" not in op.attributes:
        return "cross-replica"
    if op.opcode not in HAS_GLOBAL_IDS:
        return "cross-partition"
    return "flattened-ids" if op.attr("use_global_device_ids") else "cross-replica-and-partition"


def _window_traits(window: Iterable[WindowDim]) -> Iterator[str]:
    for w in window:
        for name, default in WindowDim._field_defaults.items():
            if (value := getattr(w, name)) != default:
                yield f"{'negative ' * (value < 0)}{name}"


def _attribute_traits(op: Instruction) -> Iterator[str]:
    for name, value in op.attributes.items():
        if name in _NAMED_VALUES:
            yield f"{name}={value}"
        elif name == "window":
            yield from (f"window {trait}" for trait in _window_traits(value))
        elif name == "padding":
            yield from ("negative" for low, high, _ in value if min(low, high) < 0)
            yield from ("interior" for *_, interior in value if interior)
        elif name == "slice":
            yield from ("stride" for *_, stride in value if stride > 1)
        elif name in RULES[op.opcode].optional and value != DEFAULTS.get(name):
            yield name
    if len(op.shape.elements) > 1 and RULES[op.opcode].family != "control":
        yield "variadic"


def _shape_traits(shape: Shape) -> Iterator[str]:
    if shape.size == 0:
        yield "empty"
    if shape.dynamic:
        yield "dynamic"
    if shape.size > _SIZE_CLASSES[-1]:
        yield f"over {next(n for n in _SIZE_CLASSES if shape.size > n)} elements"


def _producer(op: Instruction) -> str:
    is_splat = op.opcode == "broadcast" and op.operands[0].opcode == "constant"
    return "splat" if is_splat else op.opcode


def features_of(instructions: Iterable[Instruction]) -> set[Feature]:
    found: set[Feature] = set()
    for op in instructions:
        arrays = [leaf for leaf in op.shape.leaves() if leaf.is_array]
        found.add(("opcodes", op.opcode))
        found.update(("types", leaf.type.name) for leaf in arrays)
        found.update(("shapes", trait) for leaf in arrays for trait in _shape_traits(leaf))
        arrays += [x.shape for x in op.operands[:1] if x.shape.is_array]
        found.update(("opcode_types", f"{op.opcode} {leaf.type.name}") for leaf in arrays)
        if op.opcode in _PLUMBING:
            continue
        found.update(("pairs", f"{op.opcode} of {_producer(x)}") for x in op.operands)
        found.update(("attributes", f"{op.opcode} {trait}") for trait in _attribute_traits(op))
        if RULES[op.opcode].family == "collective" and op.operands:
            found.add(("group_modes", _group_mode(op)))
    return found
