"""Collectives. Each device posts its operands, and works out its own result from everyone's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...ir import ExecutionError, Instruction, Module, UnsupportedError
from ...ir.devices import TRANSFER_PAIRS, named_ids
from ...ir.fields import read_fields
from ...ir.ops.collective import HAS_GLOBAL_IDS, ROOTED
from ..interpreter import Interpreter, evaluates
from ..numerics import Array
from .control import zeros
from .external import take_infeed
from .indexing import as_index
from .reduction import reduce_arrays


def _id_space(run: Interpreter, op: Instruction) -> list[list[int]]:
    """Return the devices that each id in the op's groups or pairs means, as seen from this one."""
    replicas, partitions = run.rendezvous.replicas, run.rendezvous.partitions
    grid = np.arange(replicas * partitions).reshape(replicas, partitions)
    replica, partition = divmod(run.device, partitions)
    if op.attr("channel_id") is None:
        return grid[:, partition, None].tolist()
    if op.opcode not in HAS_GLOBAL_IDS:
        return grid[replica, :, None].tolist()
    return (grid.reshape(-1, 1) if op.attr("use_global_device_ids") else grid).tolist()


def _resolve(
    run: Interpreter, op: Instruction, id_lists: Sequence[Sequence[int]]
) -> list[list[int]]:
    space = _id_space(run, op)
    for member in (member for ids in id_lists for member in ids if member >= len(space)):
        raise ExecutionError(
            f"%{op.name} names id {member}, but this run has {run.rendezvous.replicas} replicas × "
            f"{run.rendezvous.partitions} partitions; pass "
            "every device's arguments to run_replicated",
            op.location,
        )
    return [[d for member in ids for d in space[member]] for ids in id_lists or [range(len(space))]]


def group_of(run: Interpreter, op: Instruction) -> list[int]:
    """Return this device's group in order. An op with a root may leave a device in no group."""
    for group in _resolve(run, op, op.attr("replica_groups")):
        if run.device in group:
            return group
    if op.opcode not in ROOTED:
        raise ExecutionError(f"%{op.name}: device {run.device} is in no replica group", op.location)
    return []


def meet(run: Interpreter, op: Instruction, operands: Sequence[Any]) -> tuple[int, list[Any]]:
    """Return this device's rank in its group, and every member's value of each operand."""
    group = group_of(run, op)
    posted = run.rendezvous.exchange(run.device, group, op, operands)
    return group.index(run.device), list(zip(*posted, strict=True))


def share(op: Instruction, x: Array, count: int, rank: int) -> Array:
    """Return one of `count` equal parts along the op's dimension."""
    (axis,) = op.attr("dimensions")
    if x.shape[axis] % count:
        raise ExecutionError(
            f"%{op.name}: {count} devices cannot share {x.shape[axis]} elements", op.location
        )
    return np.split(x, count, axis)[rank]


def as_declared(op: Instruction, results: Sequence[Any]) -> Any:
    """Nest the results. Their sizes depend on the number of devices, which only a run knows."""
    shape = op.shape.elements[1] if op.opcode == "all-gather-start" else op.shape
    if [r.shape for r in results] != [
        leaf.dims for leaf in shape.leaves()
    ] and not shape.is_dynamic:
        message = (
            f"%{op.name} is declared as {shape}, but its group "
            f"gives {[list(r.shape) for r in results]}"
        )
        raise ExecutionError(message, op.location)
    return shape.nest(results)


@evaluates("replica-id partition-id")
def _device_id(run: Interpreter, op: Instruction) -> Array:
    return np.array(
        divmod(run.device, run.rendezvous.partitions)[op.opcode == "partition-id"], np.uint32
    )


@evaluates("all-reduce all-reduce-start reduce-scatter")
def _all_reduce(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    rank, columns = meet(run, op, operands)
    if op.opcode == "reduce-scatter":
        columns = [[share(op, x, len(column), rank) for x in column] for column in columns]
    return as_declared(op, [reduce_arrays(run, op.attr("to_apply"), column) for column in columns])


@evaluates("all-gather all-gather-start")
def _all_gather(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    (axis,) = op.attr("dimensions")
    result = as_declared(
        op, [np.concatenate(column, axis) for column in meet(run, op, operands)[1]]
    )
    return result if op.opcode == "all-gather" else (op.shape.elements[0].nest(operands), result)


@evaluates("all-to-all")
def _all_to_all(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    rank, columns = meet(run, op, operands)
    count = len(columns[0])
    if op.attr("dimensions"):
        return np.concatenate(
            [share(op, x, count, rank) for x in columns[0]], op.attr("dimensions")[0]
        )
    if count != len(operands):
        raise ExecutionError(
            f"%{op.name} has {len(operands)} operands for {count} devices", op.location
        )
    return columns[rank]


def meet_at_roots(
    run: Interpreter, op: Instruction, operands: Sequence[Any]
) -> tuple[int, list[tuple[int, Any]]]:
    """Return this device's rank, and for each array its root's rank and every member's value."""
    rank, columns = meet(run, op, operands)
    if not op.attr("has_dynamic_root"):
        return rank, [(0, column) for column in columns]
    named = [roots.tolist() for roots in columns.pop()]
    if named.count(named[0]) < len(named) or not all(0 <= n < len(named) for n in named[0]):
        message = f"%{op.name}: the members must name the same ranks as roots, not {named}"
        raise ExecutionError(message, op.location)
    return rank, list(zip(named[0], columns, strict=True))


@evaluates("collective-reduce")
def _collective_reduce(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    if not group_of(run, op):
        return zeros(op.shape)
    rank, rooted = meet_at_roots(run, op, operands)
    return op.shape.nest(
        reduce_arrays(run, op.attr("to_apply"), column)
        if rank == root
        else np.zeros_like(column[0])
        for root, column in rooted
    )


@evaluates("collective-broadcast")
def _collective_broadcast(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    if not group_of(run, op):
        return zeros(op.shape)
    return op.shape.nest(column[root] for root, column in meet_at_roots(run, op, operands)[1])


@evaluates("collective-permute collective-permute-start")
def _collective_permute(run: Interpreter, op: Instruction, *operands: Array) -> Any:
    (everyone,) = _resolve(run, op, ())
    posted = run.rendezvous.exchange(run.device, everyone, op, operands)
    started = op.opcode.endswith("start")
    shape = op.shape.elements[1] if started else op.shape
    result = zeros(shape)
    for source, target in _pairs(run, op, op.attr("source_target_pairs")):
        if target == run.device:
            result = shape.nest(posted[everyone.index(source)])
    return (shape.nest(operands), result, *map(zeros, op.shape.elements[2:])) if started else result


def _pairs(run: Interpreter, op: Instruction, pairs: Sequence[Sequence[int]]) -> list[list[int]]:
    return _resolve(run, op, pairs) if pairs else []


@evaluates("ragged-all-to-all")
def _ragged_all_to_all(
    run: Interpreter, op: Instruction, source: Array, output: Array, *tables: Array
) -> Array:
    group = group_of(run, op)
    if tables[0].size % len(group):
        raise ExecutionError(
            f"%{op.name}: {len(group)} devices cannot share {tables[0].size} updates", op.location
        )
    rank, (sources, *columns) = meet(
        run, op, [source, *(as_index(t).reshape(len(group), -1) for t in tables)]
    )
    input_offsets, send_sizes, output_offsets, receive_sizes = columns
    result, writers = output.copy(), np.full(len(output), -1)
    for peer, update in np.ndindex(input_offsets[0].shape):
        start, size, place = (
            int(t[peer][rank, update]) for t in (input_offsets, send_sizes, output_offsets)
        )
        expected = int(receive_sizes[rank][peer, update])
        problem = None
        if size != expected:
            problem = f"the receiver expects {expected}"
        elif size < 0 or (size and not 0 <= start <= len(source) - size):
            problem = f"they start at row {start} of an input of {len(source)}"
        elif size and not 0 <= place <= len(output) - size:
            problem = f"they land at row {place} of an output of {len(output)}"
        elif size and (other := writers[place : place + size].max()) >= 0:
            problem = f"at row {place} they overlap rows from device {other}"
        if problem:
            message = (
                f"%{op.name}: device {group[peer]} sends {size} "
                f"rows to device {run.device}, but {problem}"
            )
            raise ExecutionError(message, op.location)
        if size:
            result[place : place + size] = sources[peer][start : start + size]
            writers[place : place + size] = group[peer]
    return result


def _transfer_pairs(run: Interpreter, op: Instruction) -> list[list[int]]:
    if TRANSFER_PAIRS not in read_fields(op.attr("frontend_attributes")):
        raise UnsupportedError(f"%{op.name} has no {TRANSFER_PAIRS} to name its peer", op.location)
    return _pairs(run, op, named_ids(op))


def _channel(run: Interpreter, op: Instruction) -> int | None:
    """A send and a receive with no partner on their own channel are paired by their devices."""
    channel = op.attr("channel_id")
    return channel if channel in _shared_channels(run.module) else None


@lru_cache(maxsize=4)
def _shared_channels(module: Module) -> set[int]:
    sent, received = (
        {op.attr("channel_id") for op in module.entry.walk() if op.opcode == opcode}
        for opcode in ("send", "recv")
    )
    return sent & received


@evaluates("send")
def _send(run: Interpreter, op: Instruction, value: Any, token: None) -> Any:
    if op.attr("is_host_transfer"):
        run.outfeed.append(value)
    else:
        for source, target in _transfer_pairs(run, op):
            if source == run.device:
                run.rendezvous.send(source, target, op, _channel(run, op), value)
    return value, zeros(op.shape.elements[1]), token


@evaluates("send-done")
def _send_done(*_: Any) -> None:
    return None


@evaluates("recv")
def _recv(run: Interpreter, op: Instruction, token: None) -> Any:
    """The data arrives at recv-done. Until then the context word holds its source, plus one."""
    if op.attr("is_host_transfer"):
        return take_infeed(run, op), zeros(op.shape.elements[1]), token
    sources = [source for source, target in _transfer_pairs(run, op) if target == run.device]
    return zeros(op.shape.elements[0]), np.array(sources[0] + 1 if sources else 0, np.uint32), token


@evaluates("recv-done")
def _recv_done(run: Interpreter, op: Instruction, pending: tuple[Any, Array, None]) -> Any:
    value, source, token = pending
    if source:
        value = run.rendezvous.receive(int(source) - 1, run.device, op, _channel(run, op))
    return value, token
