"""The custom calls that hold a Pallas kernel. Each means what its interpreted form computes."""

import re
from collections.abc import Callable
from functools import lru_cache

from ..builder import Builder
from ..errors import UnsupportedError
from ..module import Computation, Instruction

MOSAIC_GPU = "mosaic_gpu_v2"
KERNEL_TARGETS = frozenset(
    [MOSAIC_GPU, "__gpu$xla.gpu.triton", "triton_kernel_call_ffi", "tpu_custom_call"]
)
KERNEL_TAG = "interpreted_form"
"""The frontend attribute that holds a call's key in `interpreted_forms`."""

interpreted_forms: dict[str, Callable[[], Computation]] = {}
"""The kernels that this process has traced. Each form returns the flat list of its results."""


@lru_cache(maxsize=256)
def kernel_definition(op: Instruction) -> Computation:
    tag = re.search(rf'{KERNEL_TAG}="(\w+)"', str(op.attr("frontend_attributes")))
    try:
        if not (tag and tag[1] in interpreted_forms):
            raise UnsupportedError("a module alone does not say what it means")
        form = interpreted_forms[tag[1]]()
        taken, given = (
            [(x.type, x.dims) for x in shapes]
            for shapes in (
                [*(x.shape for x in form.parameters), *form.root.shape.leaves()],
                [*(x.shape for x in op.operands), *op.shape.leaves()],
            )
        )
        if taken != given:
            raise UnsupportedError("the call has buffers that its interpreted form lacks")
    except UnsupportedError as error:
        raise UnsupportedError(
            f"%{op.name} is a Pallas kernel, and {error.message}, so only a plain function, "
            "as in difftest.compare, can be its reference",
            op.location,
        ) from None
    b = Builder(f"{op.name}.definition")
    b.origin = op
    parameters = [b.parameter(x.shape) for x in op.operands]
    result = b.op("call", *parameters, shape=form.root.shape, to_apply=form)
    if not result.shape.is_tuple:
        return b.build(b.pack(op.shape, [result]))
    count = len(result.shape.elements)
    arrays = [b.op("get-tuple-element", result, index=n) for n in range(count)]
    return b.build(b.pack(op.shape, arrays))
