"""Ops that involve other devices."""

from ..module import Instruction
from ..shapes import TOKEN_SHAPE, Shape
from ..types import S32, U32
from .control import pending_element, started_by
from .rule import (
    UNDECLARED,
    declared,
    require,
    require_equal,
    require_kind,
    require_reducer,
    rule,
    shapes_of,
    single_axis,
)

_GROUPED = "replica_groups channel_id constrain_layout"
_GLOBAL = f"{_GROUPED} use_global_device_ids mode"

HAS_GLOBAL_IDS = frozenset(
    """all-reduce all-reduce-start all-gather all-gather-start reduce-scatter
    collective-reduce""".split()
)
"""The opcodes that take use_global_device_ids."""

ROOTED = frozenset(["collective-broadcast", "collective-reduce"])
"""One member of each group is its root, and a device may be in no group."""


def _group_size(op: Instruction, uniform: bool = True) -> int | None:
    """Check the groups, and return their size if the instruction alone determines it."""
    groups = op.attr("replica_groups")
    ids = sorted(member for group in groups for member in group)
    require(all(groups), "a replica group must not be empty")
    require(len(set(ids)) == len(ids), "replica_groups must not hold an id twice")
    require(not ids or ids[0] >= 0, "replica_groups must not hold a negative id")
    if op.opcode not in ROOTED:
        require(ids == list(range(len(ids))), f"replica_groups must hold every id below {len(ids)}")
    if uniform:
        require(len({len(group) for group in groups}) <= 1, "replica groups must have one size")
    if op.attr("use_global_device_ids"):
        require("channel_id" in op.attributes, "use_global_device_ids needs a channel_id")
        require(groups, "use_global_device_ids needs replica_groups")
    elif "channel_id" in op.attributes and op.opcode in HAS_GLOBAL_IDS:
        return None  # Each group also spans every partition.
    return len(groups[0]) if groups else None


def _require_combiner(op: Instruction) -> None:
    for shape in shapes_of(op):
        require_reducer(op.attr("to_apply"), [shape.type])


def _resized(op: Instruction, result: Shape, grow: bool) -> Shape:
    """Return the result's shape for an all-gather (`grow`) or a reduce-scatter."""
    shapes = shapes_of(op)
    axis = single_axis(op, min(shape.rank for shape in shapes))
    count = _group_size(op)
    if count is None:
        declared(op)
        sizes = [
            (s.dims[axis], r.dims[axis])
            for s, r in zip(shapes, result.leaves(), strict=False)
            if r.rank > axis
        ]
        count = max([max(pair) // min(pair) for pair in sizes if min(pair)], default=1)
    resized = []
    for shape in shapes:
        size = shape.dims[axis]
        require(grow or size % count == 0, f"{count} devices cannot share {size} elements")
        size = size * count if grow else size // count
        resized.append(shape.with_dims((*shape.dims[:axis], size, *shape.dims[axis + 1 :])))
    return Shape.one_or_tuple(resized)


@rule("replica-id partition-id", 0)
def _device_id(_: Instruction) -> Shape:
    return Shape(U32)


@rule("all-reduce all-reduce-start", (1, None), "to_apply", _GLOBAL)
def _all_reduce(op: Instruction) -> Shape:
    _group_size(op, uniform=False)
    _require_combiner(op)
    return Shape.one_or_tuple(shapes_of(op))


@rule("all-reduce-done", 1, arrays_only=False)
def _all_reduce_done(op: Instruction) -> Shape:
    return started_by(op, "all-reduce-start")


@rule("reduce-scatter", (1, None), "to_apply dimensions", _GLOBAL)
def _reduce_scatter(op: Instruction) -> Shape:
    _require_combiner(op)
    return _resized(op, op.shape, grow=False)


@rule("all-gather", (1, None), "dimensions", _GLOBAL)
def _all_gather(op: Instruction) -> Shape:
    return _resized(op, op.shape, grow=True)


@rule("all-gather-start", (1, None), "dimensions", _GLOBAL)
def _all_gather_start(op: Instruction) -> Shape:
    result = op.shape.elements[-1] if op.shape.elements else UNDECLARED
    return Shape.tuple_of([Shape.one_or_tuple(shapes_of(op)), _resized(op, result, grow=True)])


@rule("all-gather-done collective-permute-done", 1, arrays_only=False)
def _done(op: Instruction) -> Shape:
    return pending_element(op, 1, op.opcode.replace("done", "start"))


@rule("all-to-all", (1, None), optional=f"{_GROUPED} dimensions")
def _all_to_all(op: Instruction) -> Shape:
    shapes, count = shapes_of(op), _group_size(op)
    if op.attr("dimensions"):
        require(len(shapes) == 1, "the form with a split dimension takes one operand")
        size = shapes[0].dims[single_axis(op, shapes[0].rank)]
        require(size % (count or 1) == 0, f"{count} devices cannot share {size} elements")
        return shapes[0]
    require_equal("the operands", shapes, shapes[:1] * (count or len(shapes)))
    return Shape.tuple_of(shapes)


@rule("ragged-all-to-all", 6, optional=_GROUPED)
def _ragged_all_to_all(op: Instruction) -> Shape:
    source, output, *tables = shapes_of(op)
    require(source.dims and output.dims, "the input and output must have a ragged dimension")
    require_equal("the output", output, source.with_dims(output.dims[:1] + source.dims[1:]))
    require_kind("offsets and sizes", tables[0].type, "signed unsigned")
    require_equal("offsets and sizes", tables, tables[:1] * 4)
    require(tables[0].rank in (1, 2), "offsets and sizes must have rank 1 or 2")
    count = _group_size(op) or 1
    require(tables[0].dims[0] % count == 0, f"{count} devices cannot share {tables[0]}")
    return output


@rule("collective-broadcast", (1, None), optional=f"{_GROUPED} has_dynamic_root")
def _collective_broadcast(op: Instruction) -> Shape:
    _group_size(op, uniform=False)
    shapes = shapes_of(op)
    if op.attr("has_dynamic_root"):
        roots = shapes.pop()
        require(shapes, "needs an operand before the roots")
        require_equal("the roots", roots, Shape(S32, (len(shapes),)))
    return Shape.one_or_tuple(shapes)


@rule("collective-reduce", (1, None), "to_apply", f"{_GLOBAL} has_dynamic_root")
def _collective_reduce(op: Instruction) -> Shape:
    result = _collective_broadcast(op)
    for shape in result.leaves():
        require_reducer(op.attr("to_apply"), [shape.type])
    return result


@rule("collective-permute", (1, None), "source_target_pairs", "channel_id slice_sizes")
def _collective_permute(op: Instruction) -> Shape:
    pairs = op.attr("source_target_pairs")
    require(not op.attr("slice_sizes"), "its buffers, offsets, pairs and slice_sizes do not agree")
    require(all(len(p) == 2 and min(p) >= 0 for p in pairs), "pairs must be {source,target}")
    for side, role in enumerate(("source", "target")):
        require(len({p[side] for p in pairs}) == len(pairs), f"a device is a {role} twice")
    return Shape.one_or_tuple(shapes_of(op))


@rule("collective-permute-start", (1, None), "source_target_pairs", "channel_id slice_sizes")
def _collective_permute_start(op: Instruction) -> Shape:
    return Shape.tuple_of([*[_collective_permute(op)] * 2, *op.shape.elements[2:]])


_TRANSFER = "channel_id is_host_transfer"


def _in_flight(data: Shape) -> Shape:
    return Shape.tuple_of([data, Shape(U32), TOKEN_SHAPE])


@rule("send", 2, optional=_TRANSFER, arrays_only=False)
def _send(op: Instruction) -> Shape:
    require_equal("the second operand", op.operands[1].shape, TOKEN_SHAPE)
    return _in_flight(op.operands[0].shape)


@rule("recv", 1, optional=_TRANSFER, arrays_only=False)
def _recv(op: Instruction) -> Shape:
    require_equal("the operand", op.operands[0].shape, TOKEN_SHAPE)
    require(declared(op).elements, "the result must be (data, u32[], token[])")
    return _in_flight(op.shape.elements[0])


@rule("send-done recv-done", 1, optional=_TRANSFER, arrays_only=False)
def _transfer_done(op: Instruction) -> Shape:
    start = op.opcode.removesuffix("-done")
    data = pending_element(op, 0, start)
    if op.operands[0].opcode == start:
        require_equal("channel_id", op.attr("channel_id"), op.operands[0].attr("channel_id"))
    return TOKEN_SHAPE if start == "send" else Shape.tuple_of([data, TOKEN_SHAPE])
