"""cuDNN's fused attention. Arrays are brought to the order batch, head, position, feature."""

import math
from typing import Any

from ..module import Instruction
from ..types import F32
from .blas import dot_numbers
from .table import UndefinedError, config_of, defines, float_results
from .terms import Term

_MASKS = "NO_MASK PADDING CAUSAL PADDING_CAUSAL ALIBI".split()


def _dot(x: Term, x_axis: int, y: Term, y_axis: int) -> Term:
    batch = {"lhs_batch_dims": [0, 1], "rhs_batch_dims": [0, 1]}
    return x.apply("dot", y, lhs_contracting_dims=[x_axis], rhs_contracting_dims=[y_axis], **batch)


def _for_heads(x: Term, heads: int) -> Term:
    """Repeat the heads of keys or values, since neighbouring heads of queries share one."""
    batch, own, *rest = x.dims
    return x.along((batch, own, heads // own, *rest), [0, 1, 3, 4]).reshape((batch, heads, *rest))


def _summed_over_heads(x: Term, heads: int) -> Term:
    batch, own, *rest = x.dims
    return x.reshape((batch, heads, own // heads, *rest)).reduced("add", [2])


class _Attention:
    def __init__(self, op: Instruction) -> None:
        self.config: dict[str, Any] = config_of(op, "cudnn_fmha_backend_config")
        mask = self.config.get("mask_type", "CAUSAL" if self.config.get("is_causal_mask") else 0)
        self.mask = _MASKS[mask] if isinstance(mask, int) else mask
        self.scale = self.config.get("fmha_scale", 1)
        self.has_bias = "Bias" in op.attr("custom_call_target")
        lacking = {
            "dropout, whose random bits are cuDNN's own": self.config.get("dropout_rate"),
            "ALiBi": self.mask == "ALIBI",
            "packed sequences": int(self.config.get("max_seg_per_batch", 0)) > 1,
            "pages": self.config.get("is_paged_attention"),
            "a function of the scores": op.called,
        }
        for feature in filter(lacking.get, lacking):
            raise UndefinedError(feature)

    def ordered(self, x: Term, product: str, side: str, sums_positions: bool) -> Term:
        """Reorder an operand, by the dimension numbers of a product that takes it."""
        numbers = dot_numbers(self.config[f"{product}_dot_dimension_numbers"])
        batch, inner = numbers[f"{side}_batch_dims"], numbers[f"{side}_contracting_dims"]
        free = tuple(axis for axis in range(4) if axis not in batch + inner)
        return x.to(F32).transpose(batch + (inner + free if sums_positions else free + inner))

    def scores(self, q: Term, k: Term, extra: list[Term]) -> tuple[Term, Term]:
        """Return the biased scores and their mask. `extra` holds the bias and then the lengths."""
        scores = _dot(q, 3, _for_heads(k, q.dims[1]), 3) * self.scale
        if self.has_bias:
            scores += extra[0].to(F32)
        row, column = scores.position(2), scores.position(3)
        counts = column.test("LE", row) if "CAUSAL" in self.mask else column.test("GE", 0)
        if (length := int(self.config.get("sliding_window_length", 0))) > 0:
            counts = counts.each("and", column.test("GT", row - length))
        lengths = extra[self.has_bias :]
        for position, size in zip(
            (row, column) if "PADDING" in self.mask else (), lengths, strict=True
        ):
            counts = counts.each("and", position.test("LT", size.reshape((q.dims[0], 1, 1, 1))))
        return scores, counts

    def forward(self, q: Term, k: Term, v: Term, extra: list[Term], gain: Any = 1) -> list[Term]:
        """Return the result, each row's log-sum-exp, and the weights. A masked row gives zeros."""
        q, k = self.ordered(q, "bmm1", "lhs", False) * gain, self.ordered(k, "bmm1", "rhs", False)
        scores, counts = self.scores(q, k, extra)
        top = scores.where(counts, -math.inf).reduced("maximum", [3])
        powers = (scores - top).apply("exponential").where(counts, 0)
        total = powers.reduced("add", [3])
        weights = (powers / total).where(counts, 0)
        v = _for_heads(self.ordered(v, "bmm2", "rhs", True), q.dims[1])
        return [_dot(weights, 3, v, 2), top + total.apply("log"), weights]

    def backward(self, operands: list[Term], logs: Term, extra: list[Term]) -> list[Term]:
        """Return the gradients of the queries, keys, values and scores."""
        q, k, v, out, gradient = operands
        q, k = (
            self.ordered(q, "bmm1_grad_gemm1", "rhs", True),
            self.ordered(k, "bmm1_grad_gemm2", "rhs", True),
        )
        v = self.ordered(v, "bmm2_grad_gemm2", "rhs", False)
        out, gradient = (self.ordered(x, "bmm2_grad_gemm1", "rhs", True) for x in (out, gradient))
        (scores, counts), heads = self.scores(q, k, extra), q.dims[1]
        weights = (scores - logs.reshape((*q.dims[:3], 1))).apply("exponential").where(counts, 0)
        change = _dot(gradient, 3, _for_heads(v, heads), 3) - (gradient * out).reduced("add", [3])
        change = (weights * change).where(counts, 0)
        return [
            _dot(change, 3, _for_heads(k, heads), 2) * self.scale,
            _summed_over_heads(_dot(change, 2, q, 2) * self.scale, k.dims[1]),
            _summed_over_heads(_dot(weights, 2, gradient, 2), v.dims[1]),
            change,
        ]


_KINDS = [
    f"__cudnn$fmha{bias}Softmax{dropout}"
    for bias in ("", "ScaleBias")
    for dropout in ("", "Dropout")
]


@defines(" ".join(_KINDS))
def _forward(op: Instruction, q: Term, k: Term, v: Term, *extra: Term) -> list[Term]:
    return _Attention(op).forward(q, k, v, list(extra))[: float_results(op)]


@defines(" ".join(f"{kind}Backward" for kind in _KINDS))
def _backward(
    op: Instruction, q: Term, k: Term, v: Term, logs: Term, gradient: Term, *rest: Term
) -> list[Term]:
    call, extra = _Attention(op), list(rest)
    out = extra.pop(call.has_bias)
    *gradients, change = call.backward([q, k, v, out, gradient], logs, extra)
    if float_results(op) < 4:
        return gradients
    shared = [axis for axis, size in enumerate(extra[0].dims) if size != change.dims[axis]]
    return [*gradients, change.reduced("add", shared)]


@defines("__cudnn$fmhaSoftmaxF8")
def _forward_f8(op: Instruction, q: Term, k: Term, v: Term, *scales: Term) -> list[Term]:
    """Define attention on f8 inputs. The rounding of the weights to f8 is left out."""
    of_q, of_k, of_v, of_weights, to_weights, to_out = scales
    out, logs, weights = _Attention(op).forward(q, k, v, [], of_q * of_k)
    out *= of_v * of_weights * to_weights
    results = [
        (out * to_out).saturated(op.shape.leaves()[0].type),
        weights.amax(),
        out.amax(),
        logs,
    ]
    return results[: float_results(op)]


@defines("__cudnn$fmhaSoftmaxBackwardF8")
def _backward_f8(op: Instruction, *operands: Term) -> list[Term]:
    arrays = [x.to(F32) * scale for x, scale in zip(operands[:5], operands[6:11], strict=True)]
    of_weights, of_change, to_weights, *to_gradients, to_change = operands[11:]
    call = _Attention(op)
    *gradients, change = call.backward(arrays, operands[5], [])
    gains = [of_change * to_change] * 2 + [of_weights * to_weights]
    gradients = [x * gain.reshape([]) for x, gain in zip(gradients, gains, strict=True)]
    scaled = zip(gradients, to_gradients, op.shape.elements, strict=False)
    return [
        *((x * scale.reshape([])).saturated(shape.type) for x, scale, shape in scaled),
        *(x.amax() for x in (*gradients, change * call.scale)),
    ]
