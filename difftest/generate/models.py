"""Motifs from neural networks, which compilers fuse or hand to special kernels."""

import math

from ...ir import ConvDims, Shape, WindowDim
from ...ir.builder import scalar_computation
from ...ir.types import F32, S32, TYPES
from .draft import Draft, motif
from .reducers import init_for
from .terms import MotifValue

_ACTIVATIONS = ("relu", "relu6", "leaky-relu", "gelu", "gelu-erf", "silu", "softplus")


def _activations(d: Draft, rank: int = 0, most: int = 4096) -> MotifValue:
    return MotifValue(d, d.operand("float", rank, d.room(most), lambda t: t.bits >= 16))


def _tile_size(d: Draft) -> int:
    """Draws a matrix's side, which is often a multiple of a matrix unit's tile."""
    return 8 * d.pick([1, 2, 2, 3, 4, 8]) if d.chance(0.5) else d.size(min(d.room(65), 257))


def _widened(x: MotifValue) -> MotifValue:
    """Mixed precision does its statistics in f32."""
    return x.to(F32) if x.shape.type.bits < 32 and x.d.chance(0.6) else x


def _softmax(x: MotifValue, axis: int) -> MotifValue:
    powers = (x - x.across("maximum", axis)).apply("exponential")
    return powers / powers.across("add", axis)


def _log_softmax(x: MotifValue, axis: int) -> MotifValue:
    shifted = x - x.across("maximum", axis)
    return shifted - shifted.apply("exponential").across("add", axis).apply("log")


def _activated(x: MotifValue, name: str) -> MotifValue:
    if name == "gelu":
        inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
        return x * ((inner.apply("tanh") + 1) * 0.5)
    if name == "gelu-erf":
        return x * ((x / math.sqrt(2)).apply("erf") + 1) * 0.5
    if name == "silu" and x.d.chance(0.5):
        return x * x.apply("logistic")
    if name == "silu":
        return x / (x.apply("negate").apply("exponential") + 1)
    if name == "leaky-relu":
        return x.where(x.test("GE", 0), x * 0.01)
    if name == "softplus":
        tail = x.apply("abs").apply("negate").apply("exponential").apply("log-plus-one")
        return x.apply("maximum", 0) + tail
    rectified = x.apply("maximum", 0)
    return rectified.apply("minimum", 6) if name == "relu6" else rectified


@motif("softmax log-softmax")
def _normalised_exponentials(d: Draft, name: str) -> None:
    x = _activations(d, 1)
    normalise = _softmax if name == "softmax" else _log_softmax
    d.keep(normalise(_widened(x), x.some_axis()).to(x.shape.type).op)


@motif("layer-norm rms-norm")
def _norm(d: Draft, name: str) -> None:
    x = _activations(d, 1)
    if d.chance(0.3):  # The residual stream is also a result.
        x = x + x.another()
        d.extra_results.append(x.op)
    wide, axis = _widened(x), x.some_axis()
    if name == "layer-norm":
        wide = wide - wide.across("add", axis) / x.dims[axis]
    variance = (wide * wide).across("add", axis) / x.dims[axis]
    scaled = (wide * (variance + 1e-5).apply("rsqrt")).to(x.shape.type) * x.along(axis)
    d.keep((scaled + x.along(axis) if name == "layer-norm" else scaled).op)


@motif("activation")
def _activation(d: Draft, _: str) -> None:
    d.keep(_activated(_activations(d), d.pick(_ACTIVATIONS)).op)


@motif("dense gated-dense")
def _dense(d: Draft, name: str) -> None:
    """A matrix product with an epilogue."""
    if d.usually(0.6 * bool(d.pool)):
        x = _activations(d, 2, 2048)
    else:
        element = d.element("float", lambda t: t.bits >= 16)
        x = MotifValue(d, d.source(Shape(element, (_tile_size(d), _tile_size(d)))))
    rows = max(1, math.prod(x.dims[:-1]))
    weights = [x.dims[-1], max(1, min(_tile_size(d), 2 * d.room() // rows))]
    y = x @ x.another(weights)
    y = y * 0.5 if d.chance(0.2) else y
    y = y + y.along(y.shape.rank - 1) if d.chance(0.7) else y
    y = _activated(y, d.pick(_ACTIVATIONS)) if d.chance(0.6) else y
    if name == "gated-dense":
        y = y * (x @ x.another(weights))
    d.keep((y + y.another() if d.chance(0.3) else y).op)


@motif("narrow-dense")
def _narrow_dense(d: Draft, _: str) -> None:
    """A product as accelerators want it: narrow factors, aligned sides, and a wide sum."""
    element = d.any_element(["bf16", "f16", "s8", "f8e4m3fn", "f8e5m2"])
    most = max(1, math.isqrt(d.room(144 * 144)))
    rows, columns, depth = (min(most, 16 * d.pick([1, 1, 2, 3, 5, 9])) for _ in range(3))
    sides = [int(element.bits == 8 or d.chance(0.5)) for _ in range(2)]
    x, y = (
        d.source(Shape(element, (outer, depth) if side else (depth, outer)))
        for outer, side in zip((rows, columns), sides, strict=True)
    )
    total = F32 if element.is_float else S32
    z = MotifValue(
        d,
        d.b.op(
            "dot",
            x,
            y,
            result_type=total,
            lhs_contracting_dims=sides[:1],
            rhs_contracting_dims=sides[1:],
        ),
    )
    d.keep((z + z.along(1) if d.chance(0.5) else z).op)


def _turned(x: MotifValue) -> MotifValue:
    rank = x.shape.rank
    return x.of(x.d.b.transpose(x.op, [*range(rank - 2), rank - 1, rank - 2]))


def _attention_gradients(weights: MotifValue, q: MotifValue, k: MotifValue, v: MotifValue) -> None:
    element, of_result = q.shape.type, q.another()
    of_weights = (of_result @ _turned(v)).to(weights.shape.type)
    mean = (of_weights * weights).across("add", weights.shape.rank - 1)
    of_scores = (weights * (of_weights - mean)).to(element)
    for x in of_scores @ k, _turned(of_scores) @ q, _turned(weights.to(element)) @ of_result:
        q.d.keep(x.op)


@motif("attention")
def _attention(d: Draft, _: str) -> None:
    batch, element = d.dims(d.integer(0, 2), 4), d.element("float", lambda t: t.bits >= 16)
    queries, keys, width = (_tile_size(d) for _ in range(3))
    if d.chance(0.6):  # In a model's proportions, with more keys than a tile holds.
        batch, keys, width = batch[:1], d.long_size(129), d.pick([16, 24, 32])
        queries = d.pick([1, 8, 16, 17, 24])
    q = MotifValue(d, d.like(Shape(element, (*batch, queries, width))))
    k, v = (q.another((*batch, keys, width)) for _ in range(2))
    rank = q.shape.rank
    scores = (q @ _turned(k)) * (1 / math.sqrt(width or 1))
    if d.chance(0.5):
        latest = scores.positions(S32, rank - 2)
        latest = latest + (keys - queries) if keys > queries and d.chance(0.7) else latest
        causal = latest.test("GE", scores.positions(S32, rank - 1))
        scores = scores.where(causal, d.pick([-math.inf, -1e4]))
    scores = _widened(scores + scores.another() if d.chance(0.2) else scores)
    if d.usually(0.7):
        weights = _softmax(scores, rank - 1)
        d.keep((weights.to(element) @ v).op)
        if d.chance(0.3):
            _attention_gradients(weights, q, k, v)
        return
    powers = (scores - scores.across("maximum", rank - 1)).apply("exponential").to(element)
    mixed = powers @ v
    d.keep((mixed / powers.reduced("add", rank - 1).spread(mixed.dims, range(rank - 1))).op)


@motif("rotary")
def _rotary(d: Draft, _: str) -> None:
    x = _activations(d, 2)
    axis, half = x.shape.rank - 1, x.dims[-1] // 2
    turned = x.part(axis, half, x.dims[-1]).apply("negate").joined(x.part(axis, 0, half), axis)
    angles = x.positions(x.shape.type, axis - 1) * x.along(axis)
    d.keep((x * angles.apply("cosine") + turned * angles.apply("sine")).op)


@motif("cross-entropy")
def _cross_entropy(d: Draft, _: str) -> None:
    x = _activations(d, 1)
    axis = x.shape.rank - 1
    labels = x.of(d.fresh(Shape(S32, x.dims[:-1]))).spread(x.dims, range(axis))
    one_hot = labels.test("EQ", x.positions(S32, axis)).to(x.shape.type)
    d.keep((_log_softmax(x, axis) * one_hot).reduced("add", axis).apply("negate").op)


@motif("adam momentum")
def _optimiser(d: Draft, name: str) -> None:
    """Several results from shared inputs, for one or two arrays of weights."""
    first = _activations(d)
    for gradient in [first, first.another(d.dims(most=256))][: d.integer(1, 2)]:
        if gradient.dims and d.chance(0.3):
            length = (gradient * gradient).across("add", gradient.some_axis()).apply("sqrt")
            gradient = gradient / length.apply("maximum", 1)
        step = mean = gradient.another() * 0.9 + gradient * 0.1
        if name == "adam":
            square = gradient.another().apply("abs") * 0.999 + gradient * gradient * 0.001
            step = mean / (square.apply("sqrt") + 1e-3)
            d.extra_results.append(square.op)
        d.extra_results.append(mean.op)
        d.keep((gradient.another() - step * 0.01).op)


@motif("quantise")
def _quantise(d: Draft, _: str) -> None:
    x = _activations(d, 1)
    narrow = d.any_element(["s8", "s8", "u8", "s4", "f8e4m3fn", "f8e5m2"])
    narrow = narrow if narrow.bits <= 8 else TYPES["s8"]
    top = narrow.limits[1] if narrow.is_integer else float(narrow.finfo.max)
    scale = x.apply("abs").across("maximum", x.some_axis()) / top if d.chance(0.4) else 0.125
    scaled = (x / scale).apply("round-nearest-even") if narrow.is_integer else x / scale
    stored = scaled.apply("maximum", -top).apply("minimum", top).to(narrow)
    d.keep((stored.to(x.shape.type) * scale if d.chance(0.6) else stored).op)


@motif("conv-block")
def _conv_block(d: Draft, _: str) -> None:
    """A convolution with channels last, a bias, an activation and pooling."""
    element, size = d.element("float", lambda t: t.bits >= 16), d.pick([1, 3, 3])
    height, width = (d.integer(2, 17 if d.swarm.growth > 1 else 7) for _ in range(2))
    inputs, outputs = (d.size(33 if d.swarm.growth > 1 else 8) for _ in range(2))
    x = MotifValue(d, d.like(Shape(element, (d.size(2), height, width, inputs))))
    window = [WindowDim(size, d.pick([1, 1, 2]), size // 2, size // 2)] * 2
    labels = ConvDims((0, 3, 1, 2), (2, 3, 0, 1), (0, 3, 1, 2))
    kernel = x.another([size, size, inputs, outputs])
    y = x.of(d.b.op("convolution", x.op, kernel.op, window=window, dim_labels=labels))
    y = _activated(y + y.along(3), "relu")
    if d.chance(0.6):
        opcode = d.pick(["maximum", "add"])
        pool = [WindowDim(1), *[WindowDim(2, 2, 0, 1)] * 2, WindowDim(1)]
        init, combine = init_for(d, opcode, element), scalar_computation(opcode, element)
        y = y.of(d.b.op("reduce-window", y.op, init, window=pool, to_apply=combine))
        y = y / 4 if opcode == "add" else y
    d.keep(y.op)
