"""Estimates the memory that `numerics` needs, so that it keeps to `max_array_bytes`."""

from collections.abc import Callable

from ...ir import Computation, Instruction, Module, Shape
from ...ir.demands import last_uses
from ...ir.limiting import current_limits

_SHARES_MEMORY = frozenset("tuple get-tuple-element opt-barrier domain add-dependency".split())
_COPIES = 2
"""How many arrays in f64 stand beside a live value, such as its shadow and its adjoint."""
_RESULT_COPIES = 4
_TEMPORARIES = 10
"""How many more arrays in f64, of the size of its largest, the study of one step makes."""


def _wide_bytes(shape: Shape) -> int:
    return sum(x.size * (16 if x.type.is_complex else 8) for x in shape.leaves() if x.is_array)


def _kept_bytes(op: Instruction) -> int:
    if op.opcode in ("parameter", "constant") or op.opcode in _SHARES_MEMORY:
        return 0
    return op.shape.nbytes + _COPIES * _wide_bytes(op.shape)


def _peak(computation: Computation) -> tuple[int, Instruction]:
    live, peak = 0, (0, computation.root)
    for op, dying in zip(computation.instructions, last_uses(computation), strict=True):
        live += _kept_bytes(op)
        if op.opcode in ("while", "conditional"):
            inner = [_peak(callee) for callee in op.called]
        else:
            largest = max(_wide_bytes(x.shape) for x in (op, *op.operands))
            inner = [(_TEMPORARIES * largest * bool(_kept_bytes(op)), op)]
        peak = max(peak, *((live + n, at) for n, at in inner), key=lambda x: x[0])
        live -= sum(map(_kept_bytes, dying))
    return peak


def spare_bytes(module: Module, devices: int) -> float:
    """Return how much of the limit a study leaves free. Raise LimitError if it does not fit."""
    entry, limits = module.entry, current_limits()
    peak, op = _peak(entry)
    held = sum(x.shape.nbytes for x in entry.parameters)
    held += _RESULT_COPIES * _wide_bytes(entry.root.shape)
    need = (held + peak) * max(devices, module.num_partitions)
    what = f"studying {module.name} in f64 takes {{}} bytes of arrays, with its peak at %{op.name}"
    limits.require("max_array_bytes", need, what, op.location)
    return limits.max_array_bytes - need


def bytes_returned(computation: Computation, is_returned: Callable[[Instruction], bool]) -> int:
    """Return the size of what the copies of a computation and of its control flow return."""
    own = sum(op.shape.nbytes for op in computation.instructions if is_returned(op))
    inside = (op for op in computation.instructions if op.opcode in ("while", "conditional"))
    return own + sum(bytes_returned(callee, is_returned) for op in inside for callee in op.called)
