"""cuBLAS and cuBLASLt, whose targets ROCm's libraries share, and XLA's call of cuSOLVER."""

import math
from collections.abc import Callable
from typing import Any

from ..attributes import CODECS, Raw
from ..module import Instruction
from ..shapes import Shape
from ..types import F32, S32
from .table import UndefinedError, config_of, defines
from .terms import Term


def _gelu(x: Term) -> Term:
    """The libraries use the approximation by tanh."""
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)


_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "RELU": lambda x: x.each("maximum", 0),
    "GELU": _gelu,
    "SILU": lambda x: x * x.apply("logistic"),
}
_EPILOGUES = (
    "DEFAULT BIAS RELU BIAS_RELU GELU GELU_AUX BIAS_GELU BIAS_GELU_AUX SILU BIAS_SILU".split()
)


def dot_numbers(numbers: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{side}_{kind}_dims": tuple(map(int, numbers.get(f"{side}_{kind}_dimensions", ())))
        for side in ("lhs", "rhs")
        for kind in ("batch", "contracting")
    }


def _product(
    opcode: str, config: dict[str, Any], result: Shape, *operands: Term, **numbers: Any
) -> Term:
    element = F32 if result.type.is_float and result.type.bits < 32 else result.type
    precision = config.get("precision_config", {})
    if words := precision.get("operand_precision"):
        numbers["operand_precision"] = Raw(f"{{{','.join(words).lower()}}}")
    if (algorithm := precision.get("algorithm", "ALG_UNSET")) != "ALG_UNSET":
        numbers["algorithm"] = Raw(algorithm.removeprefix("ALG_").lower())
    return operands[0].apply(opcode, *operands[1:], result_type=element, **numbers)


def _bias(result: Shape, bias: Term) -> Term:
    """Return the bias, which runs along the result's most minor dimensions, whichever those are.

    XLA fuses a bias across a slice of the result, and cuBLASLt then reads past the bias's end. NaN
    stands for what it finds there.
    """
    axes = list(result.major_to_minor)
    if axes and len(bias.dims) == 1 and (missing := result.dims[axes[-1]] - bias.dims[0]) > 0:
        bias = bias.apply("pad", bias.like(math.nan), padding=((0, missing, 0),))
    while math.prod(result.dims[axis] for axis in axes[1:]) >= bias.op.shape.size and axes[1:]:
        axes.pop(0)
    return bias.reshape(result.dims[axis] for axis in sorted(axes)).along(result.dims, sorted(axes))


def _epilogue(config: dict[str, Any]) -> list[str]:
    name = config.get("epilogue", "DEFAULT")
    name = _EPILOGUES[name] if isinstance(name, int) else name
    if name not in _EPILOGUES:
        raise UndefinedError(f"the epilogue {name}")
    return list(name.split("_"))


def _finished(
    config: dict[str, Any], result: Shape, product: Term, addends: list[Term]
) -> list[Term]:
    """Return activation(alpha × product + beta × matrix + bias), and its argument if asked."""
    alpha, beta, words = (
        complex(config.get("alpha_real", 0), config.get("alpha_imag", 0)),
        config.get("beta", 0),
        _epilogue(config),
    )
    if len(addends) != bool(beta) + ("BIAS" in words):
        raise ValueError(f"{len(addends)} addends, with beta={beta} and {'_'.join(words)}")
    total = product.reshape(result.dims) * (alpha if product.type.is_complex else alpha.real)
    if beta:
        total += addends[0].to(total.type) * beta
    if "BIAS" in words:
        total += _bias(result, addends[-1].to(total.type))
    activated = next((_ACTIVATIONS[word](total) for word in words if word in _ACTIVATIONS), total)
    return [activated, total] if "AUX" in words else [activated]


def _gemm_config(op: Instruction) -> tuple[dict[str, Any], Shape, dict[str, Any]]:
    config = config_of(op, "gemm_backend_config")
    return config, op.shape.leaves()[0], dot_numbers(config["dot_dimension_numbers"])


@defines("__cublas$gemm __cublas$lt$matmul")
def _matmul(op: Instruction, lhs: Term, rhs: Term, *addends: Term) -> list[Term]:
    config, result, numbers = _gemm_config(op)
    return _finished(
        config, result, _product("dot", config, result, lhs, rhs, **numbers), [*addends]
    )


@defines("__cublas$lt$matmul$f8")
def _scaled_matmul(op: Instruction, lhs: Term, rhs: Term, *rest: Term) -> list[Term]:
    """Define an f8 product. The matrix is followed by two scales, a bias and the result's scale."""
    config, result, numbers = _gemm_config(op)
    matrix, scales = [*rest[: bool(config.get("beta"))]], [*rest[bool(config.get("beta")) :]]
    # Until 2024 all four scales were always given, and the bias came last.
    bias = [scales.pop(-1 if len(scales) == 5 else 2)] if "BIAS" in _epilogue(config) else []
    scales = [scale.reshape([]) for scale in scales]
    product = _product("dot", config, result, lhs, rhs, **numbers) * scales[0] * scales[1]
    (value,) = _finished(config, result, product, matrix + bias)
    scaled = value * scales[-1] if len(scales) > 2 and result.type.bits <= 8 else value
    return [scaled.saturated(result.type), *([value.amax()] if config.get("damax_output") else [])]


@defines("__cublas$lt$matmul$mx")
def _block_scaled_matmul(op: Instruction, *operands: Term) -> list[Term]:
    config, result, numbers = _gemm_config(op)
    return _finished(
        config, result, _product("scaled-dot", config, result, *operands, **numbers), []
    )


@defines("__op$block_scaled_dot")
def _block_scaled_dot(
    op: Instruction, lhs: Term, rhs: Term, scale: Term, *more: Term
) -> list[Term]:
    """Both factors are contracted along their last dimension.

    A third scale applies to the result.
    """
    *batch, _, inner = range(len(lhs.dims))
    sides = {
        f"{side}_{kind}_dims": axes
        for side in ("lhs", "rhs")
        for kind, axes in (("batch", batch), ("contracting", [inner]))
    }
    rhs_scale, *whole = more or [rhs.like(1)]
    product = lhs.apply("scaled-dot", rhs, scale, rhs_scale, result_type=F32, **sides)
    return [product * whole[0].to(F32) if whole else product]


@defines("__cublas$lt$groupedMatmul")
def _grouped_matmul(
    op: Instruction, lhs: Term, rhs: Term, sizes: Term, *addends: Term
) -> list[Term]:
    grouped, result = config_of(op, "grouped_gemm_backend_config"), op.shape.leaves()[0]
    config, ragged = grouped["gemm_backend_config"], grouped["ragged_dot_dimension_numbers"]
    numbers = dot_numbers(ragged["dot_dimension_numbers"]) | {
        f"{name}_dims": tuple(map(int, ragged.get(f"{name}_dimensions", ())))
        for name in ("lhs_ragged", "rhs_group")
    }
    product = _product("ragged-dot", config, result, lhs, rhs, sizes, **numbers)
    return _finished(config, result, product, [*addends])


@defines("__cublas$triangularSolve")
def _triangular_solve(op: Instruction, a: Term, b: Term) -> list[Term]:
    config = config_of(op)
    flags = {name: bool(config.get(name)) for name in ("left_side", "lower", "unit_diagonal")}
    transpose = CODECS["transpose_a"].read(config.get("transpose_a", "NO_TRANSPOSE"))
    return [a.apply("triangular-solve", b, **flags, transpose_a=transpose)]


@defines("__cusolver$cholesky")
def _cholesky(op: Instruction, a: Term) -> list[Term]:
    """Return the factor in the matrix's place, a workspace, and which matrices had no factor."""
    rank, lower = len(a.dims), bool(config_of(op).get("lower"))
    factor = a.apply("cholesky", lower=lower)
    inside = a.position(rank - 2).test("GE" if lower else "LE", a.position(rank - 1))
    failures = factor.test("NE", factor).to(S32).reduced("add", [rank - 2, rank - 1])
    workspace = Term(a.b, a.b.zeros(op.shape.elements[1]))
    return [factor.where(inside, a), workspace, failures.each("minimum", 1)]
