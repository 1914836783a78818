"""Steps for the custom calls that hlocheck defines."""

from ...ir import Shape
from ...ir.types import S32
from .draft import Draft, generates


@generates("custom-call")
def _custom_call(d: Draft, opcode: str) -> None:
    x = d.operand("float", rank=1, most=2048)
    if d.usually(0.5):
        d.keep(
            d.b.op(opcode, x, shape=x.shape, custom_call_target="Sharding", sharding="{replicated}")
        )
        return
    values = x.shape.with_dims((*x.shape.dims[:-1], min(d.size(), x.shape.dims[-1])))
    d.keep_some(
        d.b.op(
            opcode,
            x,
            shape=Shape.tuple_of([values, values.with_type(S32)]),
            custom_call_target="TopK",
        )
    )
