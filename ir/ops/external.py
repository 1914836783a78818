"""Ops that reach outside the module: custom calls, infeed and outfeed."""

from ..module import Instruction
from ..shapes import TOKEN_SHAPE, Shape
from .rule import declared, require, require_equal, rule

PASS_THROUGH_TARGETS = frozenset(
    """Sharding xla.sdy.FuncResultSharding xla.sdy.PropagationBarrier LayoutConstraint
    annotate_device_placement MoveToHost MoveToDevice Pin Unpin SetBound""".split()
)
"""Custom calls that only annotate their operand."""


@rule(
    "custom-call",
    (0, None),
    "custom_call_target",
    """custom_call_has_side_effect api_version operand_layout_constraints literal schedule
    output_to_operand_aliasing called_computations to_apply window dim_labels padding_type
    feature_group_count batch_group_count operand_precision opaque""",
    arrays_only=False,
)
def _custom_call(op: Instruction) -> Shape:
    return declared(op)


@rule("infeed", 1, optional="infeed_config", arrays_only=False)
def _infeed(op: Instruction) -> Shape:
    require_equal("the operand", op.operands[0].shape, TOKEN_SHAPE)
    require(len(declared(op).elements) == 2, "the result must be (data, token[])")
    return Shape.tuple_of([op.shape.elements[0], TOKEN_SHAPE])


@rule("outfeed", 2, optional="outfeed_config outfeed_shape", arrays_only=False)
def _outfeed(op: Instruction) -> Shape:
    require_equal("the second operand", op.operands[1].shape, TOKEN_SHAPE)
    return TOKEN_SHAPE
