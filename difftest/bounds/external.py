"""Bounds for custom calls. Nothing is known of the rounding in one that has no definition here."""

from functools import partial
from typing import Any

from ...ir import Instruction
from ...ir.library import definition
from ...ir.manual import TO_GLOBAL, TO_LOCAL
from ...ir.ops.external import PASS_THROUGH_TARGETS, is_ignorable_effect, is_python_callback
from ...ir.values import flatten
from ...ref.interpreter import EVALUATORS
from ...ref.ops.dynamic import resized
from .dynamic import with_open_padding
from .interpreter import BOUNDS, IntervalInterpreter, are_exact, bounds
from .interval import UndecidableError, of, simplest, unknown_value
from .sorting import top_k

BOUNDS.update((opcode, EVALUATORS[opcode]) for opcode in ("infeed", "outfeed"))


@bounds("custom-call")
def _custom_call(run: IntervalInterpreter, op: Instruction, *operands: Any) -> Any:
    target = op.attr("custom_call_target")
    if target in PASS_THROUGH_TARGETS:
        return op.shape.nest(flatten(operands))
    if target in TO_LOCAL + TO_GLOBAL:
        if any(leaf is None for leaf in flatten(operands)):
            raise UndecidableError(f"%{op.name} takes a token into or out of a manual region")
        return run.moved(op, flatten(operands), always=True)
    if callee := definition(op):
        return run.call(callee, operands)
    if target == "TopK":
        return top_k(run, operands[0], op.shape.elements[0].dims[-1], largest=True)
    if target in ("SliceToDynamic", "PadToStatic") and are_exact(*operands[1:]):
        x = of(operands[0])
        shaped, *sizes = flatten(run.exact(op, x.sample, *operands[1:]))
        padded = simplest(x.map(partial(resized, dims=shaped.shape)))
        return op.shape.nest([with_open_padding(run, padded, x.shape), *sizes])
    if is_python_callback(op) and not is_ignorable_effect(op):
        # A callback is the user's own function, which every backend calls.
        return run.exact(op, *operands) if are_exact(*operands) else unknown_value(op.shape)
    result = run.exact(
        op,
        *(
            x.shape.nest(leaf if leaf is None else of(leaf).sample for leaf in flatten(v))
            for x, v in zip(op.operands, operands, strict=True)
        ),
    )
    whole = not any(
        leaf.type.is_float or leaf.type.is_complex
        for x in (op, *op.operands)
        for leaf in x.shape.leaves()
    )
    return (
        result
        if whole and are_exact(*operands) and not target.endswith("Buffer")
        else unknown_value(op.shape)
    )
