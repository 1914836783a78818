"""The table of definitions, and helpers that read a call's attributes."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ..builder import Builder
from ..errors import HloError, UnsupportedError, VerifyError
from ..fields import read_fields, unquoted
from ..module import Computation, Instruction, Module
from ..registry import registrar
from ..rewrite import rewrite_module
from .kernels import KERNEL_TARGETS, kernel_definition
from .terms import Term

Define = Callable[..., Sequence[Term]]
"""Takes the call and its operands, and gives its results in any type, but not its scratch."""

DEFINITIONS: dict[str, Define] = {}

defines = registrar(DEFINITIONS)

_VENDORS = ("__cub", "__cudnn", "__cusolver", "xla.gpu.ext.", "cusolver_", "hipsolver_")


class UndefinedError(Exception):
    """The call asks for something that its definition does not cover."""


def is_vendor_call(op: Instruction) -> bool:
    """Say whether the op calls cuBLAS, cuDNN, CUB or cuSOLVER, or ROCm's counterpart."""
    return (op.attr("custom_call_target") or "").startswith(_VENDORS)


def config_of(op: Instruction, *path: str) -> dict[str, Any]:
    """Read the backend config from JSON or MLIR's dictionary. Older dumps lack the outer `path`."""
    text = unquoted(op.attr("backend_config") or "") or "{}"
    if text.lstrip("{ \n").startswith(('"', "}")):
        config = json.loads(text)
    else:
        config = {k: json.loads(v.partition(":")[0]) for k, v in read_fields(text).items()}
    for key in path:
        config = config.get(key, config)
    return config


def float_results(op: Instruction) -> int:
    """Count the float results that a call asks for, whether or not it also has scratch."""
    return sum(leaf.type.is_float for leaf in op.shape.leaves())


def definition(op: Instruction) -> Computation | None:
    """Return what a custom call computes from its operands, if that is known here."""
    if op.attr("custom_call_target") in KERNEL_TARGETS:
        return kernel_definition(op)
    return _built(op) if op.attr("custom_call_target") in DEFINITIONS else None


@lru_cache(maxsize=256)
def _built(op: Instruction) -> Computation:
    b, target = Builder(f"{op.name}.definition"), op.attr("custom_call_target")
    b.origin = op
    try:
        terms = DEFINITIONS[target](op, *(Term(b, b.parameter(x.shape)) for x in op.operands))
        shapes = op.shape.leaves()
        results = [
            x.to(s.type).reshape(s.dims).op
            for x, s in zip(terms, shapes[: len(terms)], strict=True)
        ]
        return b.build(b.pack(op.shape, [*results, *map(b.zeros, shapes[len(terms) :])]))
    except UndefinedError as error:
        raise UnsupportedError(
            f"%{op.name}: {target} with {error} is not implemented", op.location
        ) from None
    except (HloError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        reason = getattr(error, "message", repr(error))
        message = f"%{op.name}: its operands, result and backend_config do not suit {target}"
        raise VerifyError(f"{message}: {reason}", op.location) from None


def with_definitions(module: Module) -> Module:
    """Replace each custom call that has a definition with a call of it, under the same name."""

    def called(b: Builder, op: Instruction) -> Instruction | None:
        if not (callee := definition(op)):
            return None
        notes = {k: v for k, v in op.attributes.items() if k in ("metadata", "sharding")}
        return b.op("call", *op.operands, shape=op.shape, to_apply=callee, **notes)

    targets = KERNEL_TARGETS.union(DEFINITIONS)
    has_any = any(op.attr("custom_call_target") in targets for op in module.entry.walk())
    return rewrite_module(module, called) if has_any else module
