"""Finds the loops whose trips can be counted, so that their predicates need not be read back."""

import json

from ...ir import Builder, Instruction, Module
from ...ir.rewrite import rewrite_module
from ..analysis.predicates import is_ordered
from .simplify import scalar_constant

_MIRRORED = {"LT": "GT", "GT": "LT", "LE": "GE", "GE": "LE"}


def _state_index(x: Instruction) -> int | None:
    is_state = x.opcode == "get-tuple-element" and x.operands[0].opcode == "parameter"
    return x.attr("index") if is_state else None


def _trips(op: Instruction) -> int | None:
    state, test, root = op.operands[0], op.attr("condition").root, op.attr("body").root
    if (state.opcode, test.opcode, root.opcode) != ("tuple", "compare", "tuple"):
        return None
    (counter, limit), direction = test.operands, test.attr("direction")
    if _state_index(counter) is None:
        counter, limit, direction = limit, counter, _MIRRORED.get(direction, direction)
    index = _state_index(counter)
    if index is None or not counter.shape.type.is_integer or direction not in _MIRRORED:
        return None
    update = root.operands[index]
    if update.opcode not in ("add", "subtract") or _state_index(update.operands[0]) != index:
        return None
    constants = [scalar_constant(x) for x in (state.operands[index], limit, update.operands[1])]
    if any(value is None for value in constants):
        return None
    start, stop, step = map(int, constants)
    step *= 1 if update.opcode == "add" else -1
    sign = 1 if direction[0] == "L" else -1
    if step * sign <= 0:
        return None
    trips = max(0, -((start - stop - sign * (direction[1] == "E")) // step))
    least, greatest = counter.shape.type.limits
    return trips if least <= start + trips * step <= greatest else None  # Else the counter wraps.


def count_trips(module: Module) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        trips = (
            _trips(op)
            if op.opcode == "while" and not any(map(is_ordered, op.attr("condition").instructions))
            else None
        )
        if trips is None:
            return None
        return b.copy(op, op.operands, backend_config=json.dumps({"counted_trips": trips}))

    return rewrite_module(module, rewrite)


def counted_trips(op: Instruction) -> int | None:
    config = op.attr("backend_config") or ""
    return json.loads(config)["counted_trips"] if config.startswith('{"counted_trips"') else None
