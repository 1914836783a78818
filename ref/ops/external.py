"""Custom calls, infeed and outfeed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import ExecutionError, HloError, Instruction, UnsupportedError
from ...ir.library import definition
from ...ir.manual import TO_GLOBAL, TO_LOCAL, marker_shardings
from ...ir.ops.external import PASS_THROUGH_TARGETS, is_ignorable_effect, is_python_callback
from ...ir.values import checked_value, flatten
from .. import special
from ..interpreter import Interpreter, evaluates
from ..numerics import Array, convert, widest
from .control import zeros
from .dynamic import checked_sizes, resized
from .sorting import top_k

CustomCall = Callable[..., Any]

CUSTOM_CALLS: dict[str, CustomCall] = {
    **dict.fromkeys(PASS_THROUGH_TARGETS, lambda op, *xs: op.shape.nest(flatten(xs))),
    **dict.fromkeys(["AllocateBuffer", "CreateBuffer"], lambda op: zeros(op.shape)),
    **{
        f"{platform}_{name}_ffi": lambda op, x, f=f: convert(f(widest(x)), op.shape.type)
        for platform in ("cpu", "cu", "hip")
        for name, f in (("lgamma", special.lgamma), ("digamma", special.digamma))
    },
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


def _called_back(op: Instruction, *operands: Any) -> Any:
    """Call a Python callback on copies, since it may write to its arguments or keep its results."""
    token = np.zeros(0, bool)
    results = op.attr("callback")(*(token if x is None else x.copy() for x in operands))
    return op.shape.nest([np.array(result) for result in results])


@evaluates("custom-call")
def _custom_call(run: Interpreter, op: Instruction, *operands: Any) -> Any:
    target = op.attr("custom_call_target")
    if target in TO_LOCAL + TO_GLOBAL:
        return op.shape.nest(cross_manual_boundary(run, op, flatten(operands)))
    function = _called_back if op.attr("callback") else CUSTOM_CALLS.get(target)
    if is_ignorable_effect(op) and target not in CUSTOM_CALLS:
        return zeros(op.shape)
    if function is None and (callee := definition(op)):
        return run.call(callee, operands)
    if function is None:
        message = f"%{op.name}: unknown custom call {target!r}; see ref.register_custom_call"
        if is_python_callback(op):
            message = f"%{op.name} calls Python, which a file cannot hold; give the function itself"
        raise UnsupportedError(message, op.location)
    try:
        return checked_value(function(op, *operands), op.shape, "its result")
    except (UnsupportedError, MemoryError):
        raise
    except Exception as error:
        reason = (
            error.message if isinstance(error, HloError) else f"{type(error).__name__}: {error}"
        )
        what = "its Python callback" if function is _called_back else f"custom call {target!r}"
        raise ExecutionError(f"%{op.name}: {what} failed: {reason}", op.location) from error


def cross_manual_boundary(run: Interpreter, op: Instruction, arrays: list[Array]) -> list[Array]:
    """Every partition runs the whole module: it takes its part here, or joins all the parts."""
    own, results = run.device % run.rendezvous.partitions, []
    shardings = marker_shardings(run.module, op)
    for x, sharding, shape in zip(arrays, shardings, op.shape.leaves(), strict=True):
        if not shape.is_array:
            results.append(x)
            continue
        *tile, copy = np.unravel_index(sharding.devices.index(own), sharding.tiles)
        if op.attr("custom_call_target") in TO_LOCAL:
            places = (
                slice(n * size, (n + 1) * size) for n, size in zip(tile, shape.dims, strict=True)
            )
            results.append(x[(*places, ...)])
            continue
        holders = [run.device - own + d for d in sharding.devices[copy :: sharding.tiles[-1]]]
        parts = np.stack(run.rendezvous.exchange(run.device, holders, op, x))
        order = [axis + side for axis in range(x.ndim) for side in (0, x.ndim)]
        results.append(
            parts.reshape(sharding.tiles[:-1] + x.shape).transpose(order).reshape(shape.dims)
        )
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
