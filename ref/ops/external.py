"""Custom calls, infeed and outfeed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import ExecutionError, HloError, Instruction, UnsupportedError
from ...ir.ops.external import PASS_THROUGH_TARGETS
from ...ir.sharding import TO_GLOBAL, TO_LOCAL, Sharding, marker_shardings
from ...ir.values import checked_value, flatten
from ..interpreter import Interpreter, evaluates
from ..numerics import Array
from .control import zeros
from .dynamic import checked_sizes, resized
from .sorting import top_k

CustomCall = Callable[..., Any]

CUSTOM_CALLS: dict[str, CustomCall] = {
    **dict.fromkeys(PASS_THROUGH_TARGETS, lambda op, *xs: op.shape.nest(flatten(xs))),
    **dict.fromkeys(["AllocateBuffer", "CreateBuffer"], lambda op: zeros(op.shape)),
    "TopK": lambda op, x: top_k(x, op.shape.elements[0].dims[-1], largest=True),
    "PadToStatic": lambda op, x: (
        resized(x, op.operands[0].shape.dims),
        *np.array(x.shape, np.int32),
    ),
    "SliceToDynamic": lambda op, x, *sizes: resized(x, checked_sizes(op, sizes)),
}


def register_custom_call(target: str, function: CustomCall) -> None:
    """Have `function(instruction, *operands)` compute the custom calls to `target`."""
    CUSTOM_CALLS[target] = function


@evaluates("custom-call")
def _custom_call(run: Interpreter, op: Instruction, *operands: Any) -> Any:
    target = op.attr("custom_call_target")
    if target in TO_LOCAL + TO_GLOBAL:
        return op.shape.nest(cross_manual_boundary(run, op, flatten(operands)))
    if target not in CUSTOM_CALLS:
        message = f"%{op.name}: unknown custom call {target!r}; see ref.register_custom_call"
        raise UnsupportedError(message, op.location)
    try:
        return checked_value(CUSTOM_CALLS[target](op, *operands), op.shape, "its result")
    except (HloError, ValueError, TypeError, LookupError, StopIteration) as error:
        reason = error.message if isinstance(error, HloError) else repr(error)
        raise ExecutionError(
            f"%{op.name}: custom call {target!r} failed: {reason}", op.location
        ) from error


def _shard(sharding: Sharding, device: int, dims: tuple[int, ...]) -> tuple[Any, ...]:
    """The part of a global array that a device holds, given that part's dimensions."""
    if sharding.kind != "tiled":
        return (...,)
    tile = np.unravel_index(sharding.devices.index(device), sharding.tiles)
    return (*(slice(n * size, (n + 1) * size) for n, size in zip(tile, dims, strict=False)), ...)


def cross_manual_boundary(run: Interpreter, op: Instruction, arrays: list[Array]) -> list[Array]:
    """Every partition runs the whole module: it takes its shard here, or joins everyone's."""
    partitions = run.rendezvous.partitions
    first, own = run.device - run.device % partitions, run.device % partitions
    results = []
    try:
        for x, sharding, shape in zip(
            arrays, marker_shardings(run.module, op), op.shape.leaves(), strict=True
        ):
            if op.attr("custom_call_target") in TO_LOCAL:
                results.append(x[_shard(sharding, own, shape.dims)].reshape(shape.dims))
                continue
            shards = run.rendezvous.exchange(run.device, range(first, first + partitions), op, x)
            results.append(np.zeros(shape.dims, x.dtype))
            # Along a mesh axis that is not manual, devices hold the same; the first counts.
            for partition in reversed(range(partitions)):
                results[-1][_shard(sharding, partition, x.shape)] = shards[partition]
    except ValueError as error:
        raise UnsupportedError(
            f"%{op.name}: cannot follow this sharding: {error}", op.location
        ) from None
    return results


def take_infeed(run: Interpreter, op: Instruction) -> Any:
    if not run.infeed:
        raise ExecutionError(f"%{op.name} needs a value, but the infeed is empty", op.location)
    return checked_value(run.infeed.popleft(), op.shape.elements[0], f"the infeed for %{op.name}")


@evaluates("infeed")
def _infeed(run: Interpreter, op: Instruction, token: None) -> Any:
    return take_infeed(run, op), token


@evaluates("outfeed")
def _outfeed(run: Interpreter, _: Instruction, value: Any, token: None) -> None:
    run.outfeed.append(value)
    return token
