"""Estimates from a module's text what running it would take."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from .limiting import current_limits
from .module import Computation, Instruction, Module

_SHARES_MEMORY = frozenset("tuple get-tuple-element opt-barrier domain add-dependency".split())


class Demands(NamedTuple):
    instructions: int
    """The count with every call inlined, and with each loop's body counted once."""
    peak_bytes: int
    """The most bytes of arrays that are needed at one time."""
    at_peak: Instruction


_known: WeakKeyDictionary[Computation, Demands] = WeakKeyDictionary()


def last_uses(computation: Computation) -> list[list[Instruction]]:
    """Return, for each instruction, the values that nothing reads after it."""
    needed, dying = {computation.root}, []
    for op in reversed(computation.instructions):
        dying.append([v for v in dict.fromkeys((op, *op.operands)) if v not in needed])
        needed.update(op.operands)
    return dying[::-1]


def _own_bytes(op: Instruction) -> int:
    return 0 if op.opcode in _SHARES_MEMORY else op.shape.nbytes


def demands(computation: Computation) -> Demands:
    if computation not in _known:
        count = len(computation.instructions)
        live = peak = sum(map(_own_bytes, computation.parameters))
        at_peak = max(computation.parameters, key=_own_bytes, default=computation.root)
        for op, dying in zip(computation.instructions, last_uses(computation), strict=True):
            for callee in op.called:
                inner = demands(callee)
                count += inner.instructions
                needed = live + inner.peak_bytes - sum(map(_own_bytes, callee.parameters))
                if needed > peak:
                    peak, at_peak = needed, inner.at_peak
            live += 0 if op.opcode == "parameter" else _own_bytes(op)
            if live > peak:
                peak, at_peak = live, op
            live -= sum(map(_own_bytes, dying))
        _known[computation] = Demands(count, peak, at_peak)
    return _known[computation]


def require_few_instructions(module: Module) -> None:
    current_limits().require(
        "max_instructions",
        demands(module.entry).instructions,
        f"with its calls inlined, {module.name} has {{}} instructions",
        module.location,
    )


def require_small_arrays(module: Module, devices: int = 1) -> None:
    """Raise unless the arrays of all the devices fit in the host's memory limit together."""
    _, peak, op = demands(module.entry)
    where = f"at %{op.name} ({op.shape}){f' on {devices:,} devices' * (devices > 1)}"
    what = f"the arrays that are needed {where} take {{}} bytes"
    current_limits().require("max_array_bytes", peak * devices, what, op.location)
