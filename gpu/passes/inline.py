"""Removes what the compiler chooses for itself: calls, fusions, copies and layouts."""

from ...ir import Builder, Instruction, Module, Shape
from ...ir.library import definition, is_vendor_call
from ...ir.ops.external import PASS_THROUGH_TARGETS, is_ignorable_effect
from ...ir.rewrite import rewrite_module
from ...ir.types import PRED, element_type
from ...ir.values import flatten
from ..analysis import marks
from ..analysis.predicates import is_collective
from ..codegen.elements import unsupported
from ..custom_calls import CUSTOM_KERNELS
from ..emit.special import SPECIAL_FUNCTIONS
from ..lower.control import scan_as_loop
from ..lower.lapack import routine_of, triangular_solve

_IDENTITIES = frozenset(
    "copy opt-barrier domain add-dependency async-update all-reduce-done".split()
)
_SECOND_ELEMENT = frozenset("async-done copy-done all-gather-done collective-permute-done".split())


INLINED = (
    _IDENTITIES
    | _SECOND_ELEMENT
    | frozenset(
        """call fusion bitcast scan async-start copy-start all-gather-start all-reduce-start
    collective-permute-start""".split()
    )
)


def inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _bitcast(b: Builder, op: Instruction, source: Shape) -> Instruction:
    x, order = b.transpose(op.operands[0], source.major_to_minor), op.shape.major_to_minor
    if source.type is not op.shape.type:
        old, new = (8 if t is PRED else t.bits for t in (source.type, op.shape.type))
        if source.size * old != op.shape.size * new:
            if 6 in (old, new) or source.nbytes != op.shape.nbytes or source.size != op.shape.size:
                raise unsupported(op, "it depends on how sub-byte elements are packed")
            # Each element has a byte to itself.
            x = b.convert(
                b.op("bitcast-convert", x, result_type=f"u{old}"), element_type(f"u{new}")
            )
        elif new > old:
            x = b.reshape(x, [op.shape.size, new // old])
        x = b.op("bitcast-convert", x, result_type=op.shape.type)
    return b.transpose(b.reshape(x, [op.shape.dims[axis] for axis in order]), inverse(order))


def _custom_call(b: Builder, op: Instruction) -> Instruction | None:
    target = op.attr("custom_call_target")
    if target in CUSTOM_KERNELS:
        return None
    if target in PASS_THROUGH_TARGETS:
        return b.pack(op.shape, [leaf for x in op.operands for leaf in b.leaves(x)])
    if target == "SPMDFullToShardShape" and (
        sharding := (b.origin or op).operands[0].attr("sharding")
    ):
        # The marker reads its operand's sharding, which may have gone with an inlined annotation.
        return b.copy(
            op, [b.op("reshape", *op.operands, shape=op.operands[0].shape, sharding=sharding)]
        )
    if target.startswith("lapack_") and routine_of(op) == "trsm":
        return triangular_solve(b, op)
    if target == "TopK":
        return b.op("topk", *op.operands, k=op.shape.elements[0].dims[-1])
    if target not in SPECIAL_FUNCTIONS and not is_vendor_call(op) and (callee := definition(op)):
        return b.inline(callee, op.operands)
    is_idle = target in ("AllocateBuffer", "CreateBuffer") or is_ignorable_effect(op)
    return b.zeros(op.shape) if is_idle else None


def _started(b: Builder, op: Instruction) -> Instruction:
    """A `-start` op does all its work, and returns what its `-done` expects."""
    if op.opcode == "copy-start":
        return b.op("tuple", *op.operands * 2, b.zeros(op.shape.elements[2]))
    if op.opcode == "async-start":
        callee, arguments = op.attr("calls"), b.op("tuple", *op.operands)
        if is_collective(callee.root) and callee.root.operands == callee.parameters:
            result = b.copy(callee.root, op.operands, backend_config=marks.ASYNC)
        else:
            result = b.inline(callee, op.operands)
    else:
        shape = op.shape if op.opcode == "all-reduce-start" else op.shape.elements[1]
        attributes = {**op.attributes, "backend_config": marks.ASYNC}
        attributes.pop("sharding", None)
        result = b.op(op.opcode.removesuffix("-start"), *op.operands, shape=shape, **attributes)
        if op.opcode == "all-reduce-start":
            return result
        arguments = b.one_or_tuple(op.operands)
    return b.op("tuple", arguments, result, *(b.zeros(s) for s in op.shape.elements[2:]))


def _rewrite(b: Builder, op: Instruction) -> Instruction | None:
    if op.opcode in ("call", "fusion"):
        return b.inline(op.called[0], op.operands)
    if op.opcode in _IDENTITIES:
        return op.operands[0]
    if op.opcode in _SECOND_ELEMENT:
        return b.element(op.operands[0], 1)
    if op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple":
        return b.element(op.operands[0], op.attr("index"))
    if op.opcode == "scan":
        return scan_as_loop(b, op)
    if op.opcode == "bitcast":
        return _bitcast(b, op, (b.origin or op).operands[0].shape)
    if op.opcode == "custom-call":
        return _custom_call(b, op)
    if op.opcode == "constant" and op.shape.is_tuple and op.attr("value") is not None:
        pairs = zip(op.shape.leaves(), flatten(op.attr("value")), strict=True)
        return b.pack(op.shape, (b.constant(value, shape.type) for shape, value in pairs))
    return _started(b, op) if op.opcode.endswith("-start") else None


def inline(module: Module) -> Module:
    return rewrite_module(module, _rewrite, without=["is_scheduled"])
