"""Random number generators."""

from ..module import Instruction
from ..shapes import Shape
from ..types import U64
from .rule import declared, declared_array, require, require_equal, require_kind, rule, shapes_of


@rule("rng", 2, "distribution")
def _rng(op: Instruction) -> Shape:
    shape = declared_array(op)
    uniform = op.attr("distribution") == "rng_uniform"
    require_kind("the result", shape.type, "pred signed unsigned float" if uniform else "float")
    require_equal("the distribution's parameters", shapes_of(op), [Shape(shape.type)] * 2)
    return shape


@rule("rng-bit-generator", 1, "algorithm")
def _rng_bit_generator(op: Instruction) -> Shape:
    known = ("rng_default", "rng_three_fry", "rng_philox")
    require(op.attr("algorithm") in known, f"algorithm must be one of {', '.join(known)}")
    if declared(op).is_array:  # This form does not return the new state.
        return op.shape
    parts = op.shape.elements
    require(len(parts) == 2 and parts[1].is_array, "the result must be (state, bits)")
    return Shape.tuple_of([op.operands[0].shape, parts[1]])


@rule("rng-get-and-update-state", 0, "delta")
def _rng_get_and_update_state(_: Instruction) -> Shape:
    return Shape(U64, (2,))
