"""Steps for collectives, in every group mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Shape
from ...ir.ops.collective import HAS_GLOBAL_IDS
from ...ir.types import TOKEN, U32
from .choices import grouped
from .draft import Draft, generates
from .movement import with_size
from .reducers import monoid_for, reducer

_MOST = 512


@grouped
def _mode(d: Draft, opcode: str) -> tuple[dict[str, Any], int, int]:
    """A group mode's attributes, how many ids it has, and how many devices each id stands for."""
    swarm = d.swarm
    if d.usually(
        0.9
        if swarm.partitions == 1 and opcode not in HAS_GLOBAL_IDS
        else 0.25
        if swarm.replicas > 1
        else 0.05
    ):
        return {}, swarm.replicas, 1
    swarm.channels += 1
    channel = {"channel_id": swarm.channels}
    if opcode not in HAS_GLOBAL_IDS:
        return channel, swarm.partitions, 1
    if d.chance(0.45):
        return {**channel, "use_global_device_ids": True}, swarm.devices, 1
    return channel, swarm.replicas, swarm.partitions


@grouped
def _groups(d: Draft, opcode: str, uneven: bool = False) -> tuple[dict[str, Any], int]:
    """Draws replica groups, and returns their attributes and the size of the first in devices."""
    attributes, count, span = _mode(d, opcode)
    ids = d.shuffled(range(count)) if d.chance(0.7) else list(range(count))
    sizes = [n for n in (*range(1, count + 1), count, count // 2) if n]
    even = [n for n in sizes if count % n == 0]
    size = d.pick([n for n in sizes if uneven and n not in even] or even)
    groups = tuple(tuple(ids[n : n + size]) for n in range(0, count, size))
    if size == count and "use_global_device_ids" not in attributes and d.chance(0.3):
        groups = ()
    return {**attributes, "replica_groups": groups}, size * span


@grouped
def _pairs(d: Draft, count: int) -> tuple[tuple[int, int], ...]:
    pairs = list(zip(d.shuffled(range(count)), d.shuffled(range(count)), strict=True))
    return tuple(pairs if d.usually(0.5) else d.subset(pairs, 0.7))


def _divisible(d: Draft, count: int) -> tuple[Instruction, int]:
    x = d.recent(lambda s: s.size <= _MOST and any(n and n % count == 0 for n in s.dims))
    if x and d.chance(0.6):
        return x, d.pick([axis for axis, n in enumerate(x.shape.dims) if n % count == 0])
    dims = list(d.dims(d.integer(1, 3), _MOST // count))
    axis = d.below(len(dims))
    dims[axis] *= count
    return d.like(Shape(d.element(), tuple(dims))), axis


def _add(d: Draft, opcode: str, operands: Sequence[Instruction], **attributes: Any) -> None:
    """Add a collective; an asynchronous one has other work between its start and its end."""
    name, b = opcode.removesuffix("-start").removesuffix("-done"), d.b
    if name == opcode and not d.chance(0.15):
        d.keep(b.op(name, *operands, **attributes))
        return
    if name == opcode:
        inner = Builder("wrapped")
        inner.op(name, *[inner.parameter(x.shape) for x in operands], **attributes)
        pending, done = b.op("async-start", *operands, calls=inner.build()), "async-done"
    else:
        if name == "all-gather":
            attributes["shape"] = Shape.tuple_of(
                [Shape.one_or_tuple(x.shape for x in operands), attributes["shape"]]
            )
        pending, done = b.op(f"{name}-start", *operands, **attributes), f"{name}-done"
    if d.chance(0.9):
        d.keep(b.op("add", operands[0], d.like(operands[0].shape)))
    d.keep(b.op(done, pending))


def _communicates(step: Any) -> Any:
    return lambda d, opcode: step(d, opcode) if d.may_communicate else None


@generates("replica-id partition-id")
@_communicates
def _device_id(d: Draft, opcode: str) -> None:
    x, own = d.operand() if d.chance(0.9) else None, d.b.op(opcode)
    d.keep(d.b.op("add", x, d.fitted(own, x.shape)) if x else own)


@grouped
def _with_companions(d: Draft, x: Instruction) -> list[Instruction]:
    return [x, *(d.like(x.shape) for _ in range(d.pick([0, 0, 0, 1, 2])))]


@generates("all-reduce all-reduce-start all-reduce-done")
@_communicates
def _all_reduce(d: Draft, opcode: str) -> None:
    x = d.operand(most=4096)
    attributes, _ = _groups(d, "all-reduce", uneven=d.chance(0.35))
    attributes["to_apply"] = reducer(d, [monoid_for(d, x.shape.type)], [x.shape.type])
    _add(d, opcode, _with_companions(d, x), **attributes)
    if d.chance(0.35):  # Add a twin, which a compiler may combine with this collective.
        d.swarm.channels += 1
        channel = {"channel_id": d.swarm.channels} if "channel_id" in attributes else {}
        twin = attributes | channel
        if d.chance(0.25):  # Also add some that it must not combine.
            twin["to_apply"] = reducer(d, [monoid_for(d, x.shape.type)], [x.shape.type])
        elif d.chance(0.5):
            twin = {**_groups(d, "all-reduce")[0], "to_apply": twin["to_apply"]}
        _add(d, "all-reduce", [d.fresh(x.shape.with_dims(d.dims(most=64)))], **twin)


def _resized(operands: Sequence[Instruction], axis: int, size: int) -> Shape:
    return Shape.one_or_tuple(with_size(x.shape, axis, size) for x in operands)


@generates("all-gather all-gather-start all-gather-done")
@_communicates
def _all_gather(d: Draft, opcode: str) -> None:
    x, (attributes, count) = d.operand(rank=1, most=_MOST), _groups(d, "all-gather")
    axis, operands = d.below(x.shape.rank), _with_companions(d, x)
    _add(
        d,
        opcode,
        operands,
        dimensions=[axis],
        shape=_resized(operands, axis, x.shape.dims[axis] * count),
        **attributes,
    )


@generates("reduce-scatter")
@_communicates
def _reduce_scatter(d: Draft, opcode: str) -> None:
    attributes, count = _groups(d, opcode)
    x, axis = _divisible(d, count)
    operands, combine = (
        _with_companions(d, x),
        reducer(d, [monoid_for(d, x.shape.type)], [x.shape.type]),
    )
    _add(
        d,
        opcode,
        operands,
        dimensions=[axis],
        shape=_resized(operands, axis, x.shape.dims[axis] // count),
        to_apply=combine,
        **attributes,
    )


@generates("all-to-all")
@_communicates
def _all_to_all(d: Draft, opcode: str) -> None:
    attributes, count = _groups(d, opcode)
    if d.usually(0.6):
        x, axis = _divisible(d, count)
        _add(d, opcode, [x], dimensions=[axis], **attributes)
    else:
        x = d.operand(most=64)
        _add(d, opcode, [x, *(d.like(x.shape) for _ in range(count - 1))], **attributes)


@generates("collective-broadcast collective-reduce")
@_communicates
def _rooted(d: Draft, opcode: str) -> None:
    attributes, count = _groups(d, opcode, uneven=d.chance(0.3))
    groups = attributes["replica_groups"] = attributes["replica_groups"][: d.integer(1, 8)]
    x = d.operand(most=_MOST)
    operands = _with_companions(d, x)
    if opcode == "collective-reduce":
        attributes["to_apply"] = reducer(d, [monoid_for(d, x.shape.type)], [x.shape.type])
    if d.chance(0.3):
        roots = [d.below(min(map(len, groups), default=count)) for _ in operands]
        operands, attributes["has_dynamic_root"] = [*operands, d.b.constant(roots, "s32")], True
    _add(d, opcode, operands, **attributes)


@generates("collective-permute collective-permute-start collective-permute-done")
@_communicates
def _collective_permute(d: Draft, opcode: str) -> None:
    attributes, count, _ = _mode(d, "collective-permute")
    _add(
        d,
        opcode,
        _with_companions(d, d.operand(most=_MOST)),
        source_target_pairs=_pairs(d, count),
        **attributes,
    )


@generates("send recv send-done recv-done")
@_communicates
def _transfer(d: Draft, _: str) -> None:
    (attributes, count, _span), b, x = _mode(d, "send"), d.b, d.operand(most=_MOST)
    pairs = ",".join(f"{{{source},{target}}}" for source, target in _pairs(d, count))
    route = {
        "frontend_attributes": f'{{_xla_send_recv_source_target_pairs="{{{pairs}}}"}}',
        **attributes,
    }
    token, pending = b.op("after-all"), Shape.tuple_of([x.shape, Shape(U32), Shape(TOKEN)])
    receiving, sending = (
        b.op("recv", token, shape=pending, **route),
        b.op("send", x, token, **route),
    )
    for opcode, start in d.shuffled([("recv-done", receiving), ("send-done", sending)]):
        d.keep(b.op(opcode, start, **attributes))


def _offsets(d: Draft, sizes: Any, rows: int) -> Any:
    """Draws offsets for chunks of these sizes, in any order, with gaps and without overlap."""
    flat, offsets = sizes.ravel(), np.zeros(sizes.size, int)
    gaps, position = (
        np.diff(sorted(d.integer(0, rows - flat.sum()) for _ in flat), prepend=0),
        0,
    )
    for gap, chunk in zip(gaps, d.shuffled(range(flat.size)), strict=True):
        offsets[chunk] = position + gap
        position = offsets[chunk] + flat[chunk]
    return offsets.reshape(sizes.shape)


@generates("ragged-all-to-all")
@_communicates
def _ragged_all_to_all(d: Draft, opcode: str) -> None:
    (attributes, peers), swarm, updates = _groups(d, opcode), d.swarm, d.pick([1, 1, 2, 3])
    grid = np.arange(swarm.devices).reshape(swarm.replicas, swarm.partitions)
    lines = grid if "channel_id" in attributes else grid.T
    groups = [
        line[list(ids)] for line in lines for ids in attributes["replica_groups"] or [range(peers)]
    ]
    # sizes[device, peer, update] is what that device sends.
    sizes = d.choices.generator().integers(0, d.integer(2, 4), (swarm.devices, peers, updates))
    received = np.zeros_like(sizes)
    for group in groups:
        received[group] = sizes[group].swapaxes(0, 1)
    input_rows, output_rows = (
        int(n.sum((1, 2)).max()) + d.integer(not swarm.empty_arrays, 3) for n in (sizes, received)
    )
    starts = np.array([_offsets(d, own, input_rows) for own in sizes])
    places = np.array([_offsets(d, own, output_rows) for own in received])
    for group in groups:
        places[group] = places[group].swapaxes(0, 1)
    dtype, row, element = (
        d.pick([np.int32, np.int64]),
        d.dims(d.integer(0, 2), 16),
        d.element(),
    )
    tables = [
        d.given(list(table.reshape(swarm.devices, -1).astype(dtype)))
        for table in (starts, sizes, places, received)
    ]
    _add(
        d,
        opcode,
        [*(d.like(Shape(element, (rows, *row))) for rows in (input_rows, output_rows)), *tables],
        **attributes,
    )
