"""Dots and convolutions, an element to a thread."""

from collections.abc import Sequence

from ...ir import Instruction
from ...ir.types import BF16, F16, F32, PRED, ElementType
from ..analysis.indexing import Indices
from ..analysis.maps import Read
from ..analysis.products import Contraction, contraction_of
from ..codegen.code import holds
from ..codegen.elements import Elements, emits
from ..codegen.scalars import converted
from .elementwise import rounded_pair


def factor(e: Elements, read: Read, element: ElementType) -> str:
    """A factor as `element`. It is zero where the guards do not hold."""

    def value() -> str:
        return e.let(element, converted(read.operand.shape.type, element, e.read(read)))

    if not holds(read.guards):
        return value()
    (result,) = e.variables([element])
    with e.code.when(holds(read.guards)):
        e.code.assign([result], [value()])
    return result


def multiply_add(element: ElementType, a: str, b: str, total: str) -> str:
    if element.is_complex:
        return f"complex_add(complex_multiply({a}, {b}), {total})"
    if element.is_float:
        return f"fma({a}, {b}, {total})"
    return f"({a} & {b}) | {total}" if element is PRED else f"{a} * {b} + {total}"


def rounded(e: Elements, product: Contraction, total: str) -> str:
    result = product.op.shape.type
    return e.let(result, converted(product.accumulator, result, total))


def rounded_together(e: Elements, product: Contraction, totals: Sequence[str]) -> list[str]:
    result = product.op.shape.type
    if product.accumulator is not F32 or result not in (F16, BF16) or len(totals) % 2:
        return [rounded(e, product, total) for total in totals]
    pairs = zip(totals[::2], totals[1::2], strict=True)
    return [half for pair in pairs for half in rounded_pair(e.code, result, *pair)]


@emits("dot convolution")
def _serial_product(e: Elements, op: Instruction, index: Indices) -> str:
    product = contraction_of(op)
    batch, *outers = product.coordinates(index)
    element, length = product.accumulator, product.sizes[3]
    (total,) = e.variables([element])
    with e.code.loop(length, unroll=4 if length >= 64 else 1) as depth:
        a, b = (factor(e, product.read(n, batch, outers[n], depth), element) for n in range(2))
        e.code.assign([total], [multiply_add(element, a, b, total)])
    return rounded(e, product, total)
