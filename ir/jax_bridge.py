"""Converts other formats to HLO text through jaxlib, whose private interfaces stay in this file."""

import importlib
from collections.abc import Callable
from typing import Any

from .errors import ParseError, UnsupportedError
from .module import Module
from .parser import parse


def _import(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"{purpose} needs jax: install hlocheck's `xla` extra") from None


def _reparse(xla_module: Any, file: str) -> Module:
    options = _import("jaxlib._hlo", file).HloPrintOptions()
    options.print_large_constants = True
    options.print_operand_shape = False
    return parse(xla_module.to_string(options), f"{file} (as HLO)")


def from_stablehlo(source: str | bytes, file: str) -> Module:
    mlir = _import("jaxlib._jax", f"{file} is StableHLO, and reading it").mlir
    try:
        computation = mlir.mlir_module_to_xla_computation(source, False, False)
    except RuntimeError as error:
        raise ParseError(f"cannot read {file} as StableHLO: {error}") from None
    return _reparse(computation.get_hlo_module(), file)


def from_proto(data: bytes, file: str) -> Module:
    hlo = _import("jaxlib._hlo", f"{file} is binary, and reading it as an HLO proto")
    # An HloSnapshot holds an HloProto in its first field, and that an HloModuleProto in its own.
    for _ in range(3):
        try:
            return _reparse(hlo.HloModule.from_serialized_hlo_module_proto(data), file)
        except RuntimeError:
            data = _first_field(data)
    raise ParseError(f"{file} is neither text, StableHLO bytecode nor a serialised HLO proto")


def _first_field(message: bytes) -> bytes:
    length = 0
    for count, byte in enumerate(message[1:11] if message[:1] == b"\n" else b""):
        length |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return message[count + 2 : count + 2 + length]
    return b""


def from_jax(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Module:
    """Trace a JAX function on example arguments. Its parameters are their leaves, in order."""
    jax = _import("jax", "from_jax")
    jitted = function if hasattr(function, "lower") else jax.jit(function, keep_unused=True)
    lowered = getattr(jitted, "lower")(*args, **kwargs)  # noqa: B009
    return from_stablehlo(lowered.as_text(debug_info=True), getattr(function, "__name__", "<jax>"))
