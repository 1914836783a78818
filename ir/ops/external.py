"""Ops that reach outside the module: custom calls, infeed and outfeed."""

import re
from collections.abc import Sequence

from ..fields import read_fields
from ..module import Instruction
from ..shapes import TOKEN_SHAPE, Shape
from ..types import S32
from .rule import declared, require, require_equal, rule

PASS_THROUGH_TARGETS = frozenset(
    """Sharding xla.sdy.FuncResultSharding xla.sdy.PropagationBarrier LayoutConstraint
    annotate_device_placement MoveToHost MoveToDevice Pin Unpin SetBound PinToDevice PinToDeviceSram
    AssumeGatherIndicesInBound ShardBarrierFrom ShardBarrierTo __xla_internal_call_marker_before
    __xla_internal_call_marker_after""".split()
)
"""Custom calls that only annotate their operand."""

_CALLBACK = re.compile(r"xla_(ffi_|buffer_)?(partitioned_)?python_[cg]pu_callback")
_CHECKS = frozenset(
    """InspectSharding xla.sdy.ShardingGroup NopReturnToken xla.debug.Log __xla_gpu_assert
    __xla_gpu_debug_print""".split()
)


def is_python_callback(op: Instruction) -> bool:
    """Say whether the op calls a Python function.

    If it was traced in this process, its `callback` takes arrays and returns a sequence of them.
    """
    return _CALLBACK.fullmatch(op.attr("custom_call_target") or "") is not None


def callback_index(op: Instruction) -> int:
    """Return the op's position among the callbacks of the program that JAX lowered."""
    return int(read_fields(op.attr("backend_config")).get("index", "0").split()[0])


def is_ignorable_effect(op: Instruction) -> bool:
    """Say whether the op only prints, logs or checks, so that no array depends on it."""
    is_effect = is_python_callback(op) or op.attr("custom_call_target") in _CHECKS
    return is_effect and not any(leaf.is_array for leaf in op.shape.leaves())


@rule(
    "custom-call",
    (0, None),
    "custom_call_target",
    """custom_call_has_side_effect api_version operand_layout_constraints literal schedule
    output_to_operand_aliasing called_computations to_apply window dim_labels padding_type
    feature_group_count batch_group_count operand_precision opaque callback""",
    arrays_only=False,
)
def _custom_call(op: Instruction) -> Shape:
    given, target = [x.shape for x in op.operands], op.attr("custom_call_target")
    if target == "SliceToDynamic":
        _require_an_array_with_its_sizes("the operands", given, [declared(op)])
    elif target == "PadToStatic":
        _require_an_array_with_its_sizes("the result", declared(op).elements, given)
    return declared(op)


def _require_an_array_with_its_sizes(
    what: str, parts: Sequence[Shape], dynamic: Sequence[Shape]
) -> None:
    require(len(dynamic) == 1 and dynamic[0].is_array, "it takes or gives one dynamic array")
    element, rank = dynamic[0].type, dynamic[0].rank
    require(
        [(x.type, x.rank) for x in parts] == [(element, rank)] + [(S32, 0)] * rank,
        f"{what} must be {element.name} of rank {rank}, and an s32[] for each dimension",
    )


@rule("infeed", 1, optional="infeed_config", arrays_only=False)
def _infeed(op: Instruction) -> Shape:
    require_equal("the operand", op.operands[0].shape, TOKEN_SHAPE)
    require(len(declared(op).elements) == 2, "the result must be (data, token[])")
    return Shape.tuple_of([op.shape.elements[0], TOKEN_SHAPE])


@rule("outfeed", 2, optional="outfeed_config outfeed_shape", arrays_only=False)
def _outfeed(op: Instruction) -> Shape:
    require_equal("the second operand", op.operands[1].shape, TOKEN_SHAPE)
    return TOKEN_SHAPE
