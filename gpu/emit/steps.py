"""What an emitter gives."""

from dataclasses import dataclass

from ...ir import Shape
from ..codegen.kernel import Kernel
from ..schemes.base import Scheme


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    kernel: Kernel
    integers: tuple[int, ...] = ()
    schemes: tuple[Scheme, ...] = ()
    """How the kernel, or each of its parts, is laid out, if the cost model chose that."""
    scratch: tuple[Shape, ...] = ()
    """Work space, whose buffers follow the outputs'."""
