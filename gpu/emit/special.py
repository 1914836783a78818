"""The gamma functions that newer versions of JAX leave to custom calls."""

from ...ir import Instruction
from ...ir.types import F64
from ..codegen.elements import unsupported
from ..codegen.kernel import KernelBuilder, block_size
from ..codegen.scalars import converted
from .steps import Step

SPECIAL_FUNCTIONS = {
    f"{platform}_{name}_ffi": name
    for platform in ("cpu", "cu", "hip")
    for name in ("lgamma", "digamma")
}


def emit_special_function(op: Instruction) -> list[Step]:
    """Emit a special function, which is computed in f64 whatever the type."""
    if [x.shape for x in op.operands] != [op.shape] or not op.shape.type.is_float:
        raise unsupported(op, "it must take one array of floats and give another like it")
    if not op.shape.size:
        return []
    kernel, element = KernelBuilder([op.shape], [op.shape]), op.shape.type
    blocks, item = kernel.each(op.shape.size, threads := block_size(op.shape.size))
    name = SPECIAL_FUNCTIONS[op.attr("custom_call_target")]
    value = kernel.code.let("double", f"{name}({converted(element, F64, kernel.load(0, item))})")
    kernel.store(0, item, converted(F64, element, value))
    return [Step(kernel.finish(name, blocks, threads))]
