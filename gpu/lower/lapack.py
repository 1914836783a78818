"""Reads JAX's LAPACK custom calls. Their triangular solve is HLO's own."""

import re

from ...ir import Builder, Instruction
from ..codegen.elements import unsupported
from .expanders import apply

_TRANSPOSES = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


def routine_of(op: Instruction) -> str:
    """`getrf` for `lapack_sgetrf_ffi`; any other target as it is."""
    return re.sub(r"^lapack_[sdcz](\w+)_ffi$", r"\1", op.attr("custom_call_target"))


def _setting(op: Instruction, key: str, spellings: dict[str, str]) -> str:
    found = re.search(rf"\b{key} = (\w+)", str(op.attr("backend_config")))
    if not found or found[1] not in spellings:
        raise unsupported(op, f"its backend_config needs {key} = {' or '.join(spellings)}")
    return spellings[found[1]]


def letter(op: Instruction, key: str, letters: str) -> str:
    """Read one of LAPACK's options, which JAX writes as the letter's code."""
    return _setting(op, key, {str(ord(choice)): choice for choice in letters})


def is_set(op: Instruction, key: str) -> bool:
    return bool(_setting(op, key, {"true": "true", "false": ""}))


def triangular_solve(b: Builder, op: Instruction) -> Instruction:
    """A third operand, which earlier versions of JAX pass, scales the right-hand side."""
    operands = list(op.operands)
    if len(operands) == 3 and operands[2].shape.is_scalar:
        operands[1:] = [apply(b, "multiply", *operands[1:])]
    return b.op(
        "triangular-solve",
        *operands,
        shape=op.shape,
        left_side=letter(op, "side", "LR") == "L",
        lower=letter(op, "uplo", "LU") == "L",
        unit_diagonal=letter(op, "diag", "UN") == "U",
        transpose_a=_TRANSPOSES[letter(op, "trans_x", "NTC")],
    )
