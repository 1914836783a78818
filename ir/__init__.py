"""HLO: its types, shapes and modules, with a parser, a printer, a builder and a verifier."""

from .attributes import ConvDims, WindowDim
from .builder import Builder
from .errors import (
    ExecutionError,
    HloError,
    InputError,
    LimitError,
    ParseError,
    UnsupportedError,
    VerifyError,
)
from .limiting import limits
from .module import Computation, Instruction, Module
from .readers import jax_bridge as jax_bridge
from .readers.files import Source, find_modules, load
from .readers.jax_bridge import to_stablehlo
from .readers.jax_tracer import from_jax
from .readers.strings import parse
from .shapes import Shape
from .types import ElementType, element_type
from .verifier import verify

__all__ = [
    "Builder",
    "Computation",
    "ConvDims",
    "ElementType",
    "ExecutionError",
    "HloError",
    "InputError",
    "Instruction",
    "LimitError",
    "Module",
    "ParseError",
    "Shape",
    "Source",
    "UnsupportedError",
    "VerifyError",
    "WindowDim",
    "element_type",
    "find_modules",
    "from_jax",
    "limits",
    "load",
    "parse",
    "to_stablehlo",
    "verify",
]
