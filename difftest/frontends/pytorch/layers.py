"""Convolutions, pools, norms and attention, with the roundings of PyTorch's own kernels."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .lowerings import lowers, widened


def _each(values: Any, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


@lowers("aten.convolution")
def _convolution(_: Any, x: Any, w: Any, bias: Any, *settings: Any) -> Any:
    strides, pads, dilations, is_transposed, extra, groups = settings
    strides, pads, dilations, extra = (
        _each(s, x.ndim - 2) for s in (strides, pads, dilations, extra)
    )
    edges, spread = [(n, n) for n in pads], None
    if is_transposed:
        w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        w = jnp.flip(w.reshape(-1, *w.shape[2:]), tuple(range(2, x.ndim)))
        reaches = [d * (k - 1) - p for d, k, p in zip(dilations, w.shape[2:], pads, strict=True)]
        edges = [(n, n + more) for n, more in zip(reaches, extra, strict=True)]
        strides, spread = [1] * len(strides), strides
    dtype = None if bias is None else widened(bias).dtype
    y = lax.conv_general_dilated(
        x, w, strides, edges, spread, dilations, None, groups, preferred_element_type=dtype
    )
    return y if bias is None else y + widened(bias).reshape(-1, *[1] * (x.ndim - 2))


@lowers("aten.convolution_backward")
def _convolution_backward(out: Any, g: Any, x: Any, w: Any, _: Any, *settings: Any) -> Any:
    pullback = jax.vjp(lambda x, w: _convolution(out, x, w, None, *settings[:-1]), x, w)[1]
    return *pullback(g), widened(g).sum((0, *range(2, g.ndim)))


def _window(x: Any, result: Any, rank: int, kernel: Any, strides: Any, pads: Any, gaps: Any) -> Any:
    """The last edge is as wide as the result's size demands, which covers `ceil_mode`."""
    kernel, strides, pads, gaps = (_each(s, rank) for s in (kernel, strides or kernel, pads, gaps))
    rows = zip(x.shape[-rank:], result.shape[-rank:], kernel, strides, pads, gaps, strict=True)
    edges = [(p, max((m - 1) * s + d * (k - 1) + 1 - n - p, 0)) for n, m, k, s, p, d in rows]
    ones = [1] * (x.ndim - rank)
    return ones + kernel, ones + strides, [(0, 0)] * len(ones) + edges, None, ones + gaps


def _max_pool(rank: int, out: Any, x: Any, kernel: Any, *settings: Any) -> Any:
    window = _window(x, out[0], rank, kernel, *(*settings, *((), 0, 1)[len(settings) :])[:3])
    places = jnp.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:])

    def first_largest(a: Any, b: Any) -> Any:
        keeps = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(keeps, a[0], b[0]), lax.select(keeps, a[1], b[1])

    start = jnp.array(-jnp.inf, x.dtype), jnp.array(places.size)
    pairs = x, jnp.broadcast_to(places, x.shape)
    chosen = lax.reduce_window(pairs, start, first_largest, *window)[1]
    return lax.reduce_window(x, -math.inf, lax.max, *window), chosen


def _max_pool_backward(rank: int, _: Any, g: Any, x: Any, *settings: Any) -> Any:
    rows = math.prod(x.shape[:-rank])
    at = jnp.arange(rows)[:, None], settings[-1].reshape(rows, -1)
    return jnp.zeros_like(x).reshape(rows, -1).at[at].add(g.reshape(rows, -1))


def _average_pool(rank: int, out: Any, x: Any, kernel: Any, *settings: Any) -> Any:
    strides, pads, _, counts_pads, divisor = *settings, *((), 0, False, True, None)[len(settings) :]
    x, window = widened(x), _window(x, out, rank, kernel, strides, pads, 1)
    if not divisor:
        sizes, steps, edges = (part[-rank:] for part in window[:3])
        ones = jnp.ones(x.shape[-rank:], x.dtype)
        if counts_pads:
            ones = jnp.pad(ones, [(low, min(low, high)) for low, high in edges], constant_values=1)
            edges = [(0, max(high - low, 0)) for low, high in edges]
        divisor = lax.reduce_window(ones, 0.0, lax.add, sizes, steps, edges)
    return lax.reduce_window(x, 0.0, lax.add, *window) / divisor


def _average_pool_backward(rank: int, _: Any, g: Any, x: Any, *settings: Any) -> Any:
    return jax.vjp(lambda x: _average_pool(rank, g, x, *settings), widened(x))[1](widened(g))


for _rank in 2, 3:
    lowers(f"aten.max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"aten.max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    lowers(f"aten.avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"aten.avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))


def _attend(q: Any, k: Any, v: Any, is_causal: bool, mask: Any, scale: Any) -> Any:
    """The weights are rounded to the values' type before they are normalised."""
    k, v = (
        jnp.repeat(x, q.shape[1] // x.shape[1], 1) if x.shape[1] != q.shape[1] else x
        for x in (k, v)
    )
    dtype = widened(q).dtype
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=dtype)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    scores = scores if mask is None else scores + mask
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    top = lax.stop_gradient(scores.max(-1, keepdims=True))
    is_empty = top == -jnp.inf  # A row that sees no key gives zeros.
    weights = jnp.exp(scores - jnp.where(is_empty, 0, top))
    total = jnp.where(is_empty, 1, weights.sum(-1, keepdims=True))
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=dtype) / total
    return mixed.astype(q.dtype), jnp.where(is_empty, 0, top) + jnp.log(total)


@lowers("aten._scaled_dot_product_flash_attention_for_cpu")
def _attention(_: Any, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    query, key, value = args[:3]
    return _attend(query, key, value, len(args) > 4 and args[4], attn_mask, scale)


@lowers("aten._scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    _: Any, g: Any, *args: Any, attn_mask: Any = None, scale: Any = None
) -> Any:
    attend = partial(_attend, is_causal=args[6], mask=attn_mask, scale=scale)
    return jax.vjp(attend, *args[:3], has_aux=True)[1](g)
