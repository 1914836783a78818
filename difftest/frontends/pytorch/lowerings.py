"""The ops into which PyTorch decomposes all others, in JAX.

A lowering takes the shapes of the op's real result and then the op's own arguments. Its caller
converts what it returns to the result's type. Narrow floats are computed in f32 and rounded once,
as PyTorch's kernels do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from ....ir.registry import registrar

LOWERINGS: dict[str, Callable[..., Any]] = {}
lowers = registrar(LOWERINGS)


def widened(x: Any) -> Any:
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def _divide(a: Any, b: Any) -> Any:
    if jnp.issubdtype(dtype := jnp.result_type(a, b), jnp.inexact):
        return jnp.divide(a, b)
    return lax.div(*jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype)))


def _power(a: Any, b: Any) -> Any:
    is_small_whole = isinstance(b, int | float) and b in (2, 3)
    return lax.integer_pow(a, int(b)) if is_small_whole else jnp.power(a, b)


_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor cbrt ceil cos cosh exp exp2 expm1 floor fmax fmin fmod gcd hypot imag isfinite log
    log10 log1p log2 maximum minimum nextafter real reciprocal remainder round signbit sin sinh
    sqrt tan tanh trunc where"""
_PRIMS = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    "bessel_i0": special.i0, "bessel_i0e": special.i0e, "bessel_i1": special.i1,
    "bessel_i1e": special.i1e, "conj_physical": jnp.conj, "digamma": lax.digamma, "div": _divide,
    "eq": jnp.equal, "erf": lax.erf, "erf_inv": lax.erf_inv, "erfc": lax.erfc,
    "ge": jnp.greater_equal, "gt": jnp.greater, "igamma": special.gammainc,
    "igammac": special.gammaincc, "le": jnp.less_equal, "lgamma": lax.lgamma, "lt": jnp.less,
    "mul": jnp.multiply, "ndtri": special.ndtri, "ne": jnp.not_equal, "neg": jnp.negative,
    "pow": _power, "rsqrt": lax.rsqrt, "shift_left": jnp.left_shift,
    "shift_right_arithmetic": jnp.right_shift, "sub": jnp.subtract, "zeta": special.zeta,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "cat": jnp.concatenate, "rev": jnp.flip,
}  # fmt: skip
_ATEN = {
    "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "linalg_cross": lambda a, b, dim=-1: jnp.cross(a, b, axis=dim),
    "max": lambda x, *rest: _extreme(jnp.max, jnp.argmax, x, *rest),
    "min": lambda x, *rest: _extreme(jnp.min, jnp.argmin, x, *rest),
    "argmax": lambda x, dim=None, _=False: jnp.argmax(jnp.atleast_1d(x), dim),
    "argmin": lambda x, dim=None, _=False: jnp.argmin(jnp.atleast_1d(x), dim),
    "logcumsumexp": lambda x, dim: lax.cumlogsumexp(widened(x), dim % x.ndim),
    "polar": lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "relu": lambda x: jnp.maximum(x, 0),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
}
for _prefix, _table in ("prims", _PRIMS), ("aten", _ATEN):
    for _key, _function in _table.items():
        LOWERINGS[f"{_prefix}.{_key}"] = lambda _, *a, _f=_function, **k: _f(*a, **k)


def _extreme(value: Any, index: Any, x: Any, dim: int | None = None, _: bool = False) -> Any:
    x = jnp.atleast_1d(x)
    return value(x) if dim is None else (value(x, dim), index(x, dim))


@lowers("aten._to_copy aten.clone prims.clone prims.convert_element_type prims.device_put")
def _same_values(_: Any, x: Any, *__: Any, **___: Any) -> Any:
    return x


@lowers("aten.copy aten.fill prims.fill aten.full aten.full_like")
def _filled(out: Any, _: Any, value: Any, *__: Any, **___: Any) -> Any:
    return jnp.broadcast_to(jnp.asarray(value).astype(out.dtype), out.shape)


@lowers("aten.scalar_tensor prims.scalar_tensor")
def _scalar(out: Any, value: Any, **_: Any) -> Any:
    return jnp.asarray(value, out.dtype)


@lowers(
    """aten.empty aten.empty_like aten.empty_strided aten.empty_permuted aten.new_empty
    aten.new_empty_strided prims.empty_strided prims.empty_permuted aten.zero aten.zeros
    aten.zeros_like aten.new_zeros aten._efficientzerotensor"""
)
def _zeros(out: Any, *_: Any, **__: Any) -> Any:
    return jnp.zeros(out.shape, out.dtype)


@lowers("prims.iota")
def _iota(out: Any, length: int, *, start: int, step: int, **_: Any) -> Any:
    return lax.iota(out.dtype, length) * step + start


@lowers("aten.view")
def _bitcast(out: Any, x: Any, _: Any) -> Any:
    return x.view(out.dtype)


@lowers("aten.sigmoid")
def _sigmoid(out: Any, x: Any) -> Any:
    return lax.logistic(widened(x.astype(out.dtype)))


def _reduced(function: Any, _: Any, x: Any, dims: Any, **__: Any) -> Any:
    return function(x, tuple(dims))


for _key, _function in {"sum": jnp.sum, "prod": jnp.prod, "amax": jnp.max, "amin": jnp.min}.items():
    LOWERINGS[f"prims.{_key}"] = partial(_reduced, _function)


@lowers("prims.var")
def _variance(_: Any, x: Any, dims: Any, correction: Any = 1, **__: Any) -> Any:
    return jnp.var(x, tuple(dims), ddof=correction)


def _running(function: Any, out: Any, x: Any, dim: int, **_: Any) -> Any:
    return function(jnp.atleast_1d(widened(x.astype(out.dtype))), dim)


LOWERINGS["aten.cumsum"] = partial(_running, jnp.cumsum)
LOWERINGS["aten.cumprod"] = partial(_running, jnp.cumprod)


@lowers("aten.mm aten.bmm aten.mv aten.dot aten._int_mm")
def _product(out: Any, a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, preferred_element_type=out.dtype)


@lowers("aten.addmm aten.baddbmm aten.addmv")
def _product_and_bias(_: Any, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    bias = widened(bias)
    product = jnp.matmul(a, b, preferred_element_type=bias.dtype)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _index(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


@lowers("aten.index aten._unsafe_index")
def _indexed(_: Any, x: Any, indices: Any) -> Any:
    return x.at[_index(indices)].get(mode="clip")


@lowers("aten.index_put aten._unsafe_index_put")
def _index_put(_: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    places = x.at[_index(indices)]
    return (places.add if accumulate else places.set)(values.astype(x.dtype))


def _along(index: Any, dim: int) -> tuple[Any, ...]:
    grid = list(jnp.indices(index.shape, index.dtype, sparse=True))
    grid[dim] = index
    return tuple(grid)


@lowers("aten.gather")
def _gather(_: Any, x: Any, dim: int, index: Any, **__: Any) -> Any:
    return jnp.atleast_1d(x).at[_along(jnp.atleast_1d(index), dim)].get(mode="clip")


@lowers("aten.scatter aten.scatter_reduce")
def _scatter(
    _: Any, x: Any, dim: int, index: Any, source: Any, reduce: str = "", include_self: bool = True
) -> Any:
    x, index, source = jnp.atleast_1d(x), jnp.atleast_1d(index), jnp.asarray(source, x.dtype)
    at = _along(index, dim)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    if not include_self:
        start = {"prod": 1, "amax": source.min(), "amin": source.max()}.get(reduce, 0)
        x = x.at[at].set(start)
    methods = {"": "set", "prod": "multiply", "multiply": "multiply", "amax": "max", "amin": "min"}
    result = getattr(x.at[at], methods.get(reduce, "add"))(source)
    if reduce != "mean":
        return result
    counts = jnp.maximum(jnp.full_like(x, include_self).at[at].add(1), 1)
    return result / counts if jnp.issubdtype(x.dtype, jnp.inexact) else result // counts


LOWERINGS["aten.scatter_add"] = partial(_scatter, reduce="add")


@lowers("aten.nonzero")
def _nonzero(out: Any, x: Any) -> Any:
    return jnp.stack(jnp.nonzero(x, size=out.shape[0]), 1)


@lowers("aten.masked_select")
def _masked_select(out: Any, x: Any, mask: Any) -> Any:
    x, mask = jnp.broadcast_arrays(x, mask)
    return x[jnp.nonzero(mask, size=out.shape[0])]


@lowers("aten.repeat_interleave")
def _repeat_interleave(out: Any, counts: Any, **_: Any) -> Any:
    return jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=out.shape[0])


@lowers("aten.bincount")
def _bincount(out: Any, x: Any, weights: Any = None, _: int = 0) -> Any:
    return jnp.bincount(x, weights, length=out.shape[0])


@lowers("aten.searchsorted")
def _searchsorted(
    _: Any, edges: Any, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **__: Any
) -> Any:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    below = jnp.less_equal if right or side == "right" else jnp.less
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    return below(edges, jnp.asarray(x)[..., None]).sum(-1)


@lowers("aten.sort")
def _sort(_: Any, x: Any, dim: int = -1, descending: bool = False, stable: Any = False) -> Any:
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    turned = partial(jnp.flip, axis=dim) if descending else lambda y: y
    pair = turned(x), turned(lax.broadcasted_iota(jnp.int64, x.shape, dim))
    return [turned(y) for y in lax.sort(pair, dim, is_stable=bool(stable), num_keys=1)]


@lowers("aten.topk")
def _top(out: Any, x: Any, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return [lax.slice_in_dim(y, 0, k, axis=dim) for y in _sort(out, x, dim, largest)]


@lowers("aten._cdist_forward")
def _distances(_: Any, a: Any, b: Any, power: float, __: Any) -> Any:
    return jnp.linalg.norm(a[..., :, None, :] - b[..., None, :, :], power, -1)


@lowers("aten.constant_pad_nd")
def _pad(_: Any, x: Any, pads: Any, value: Any = 0) -> Any:
    edges = [(low, high, 0) for low, high in zip(pads[::2], pads[1::2], strict=True)]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, jnp.asarray(value, x.dtype), edges[::-1])


def _fft_scale(x: Any, mode: int, size: int) -> Any:
    return x if mode == 0 else x * size ** (-mode / 2)


@lowers("aten._fft_c2c aten._fft_r2c")
def _fft(_: Any, x: Any, dims: Any, mode: int, flag: bool) -> Any:
    """The flag asks for the forward transform of complex values, or half of that of real ones."""
    if jnp.iscomplexobj(x):
        function = jnp.fft.fftn if flag else partial(jnp.fft.ifftn, norm="forward")
    else:
        function = jnp.fft.rfftn if flag else jnp.fft.fftn
    return _fft_scale(function(x, axes=dims), mode, math.prod(x.shape[d] for d in dims))


@lowers("aten._fft_c2r")
def _inverse_real_fft(out: Any, x: Any, dims: Any, mode: int, _: int) -> Any:
    sizes = [out.shape[d] for d in dims]
    return _fft_scale(jnp.fft.irfftn(x, sizes, dims, norm="forward"), mode, math.prod(sizes))


def _with_unused(out: Any, first: Any) -> list[Any]:
    """LAPACK's status comes last, and is zero in any call that did not raise.

    The factors between them serve only PyTorch's own gradient, and are not exported.
    """
    return [first, *[None] * (len(out) - 2), jnp.zeros(out[-1].shape, jnp.int32)]


@lowers("aten.linalg_cholesky_ex")
def _cholesky(out: Any, x: Any, upper: bool = False, **_: Any) -> Any:
    return _with_unused(out, jnp.linalg.cholesky(x, upper=upper, symmetrize_input=False))


@lowers("aten.linalg_inv_ex")
def _inverse(out: Any, x: Any, **_: Any) -> Any:
    return _with_unused(out, jnp.linalg.inv(x))


@lowers("aten._linalg_solve_ex")
def _solve(out: Any, a: Any, b: Any, left: bool = True, **_: Any) -> Any:
    if not left:
        return _with_unused(out, jnp.linalg.solve(a.mT, b.mT).mT)
    return _with_unused(out, jnp.linalg.solve(a, b[..., None] if out[0].ndim < a.ndim else b))


@lowers("aten.linalg_solve_triangular")
def _solve_triangular(
    out: Any, a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    a, b = jnp.broadcast_to(a, out.shape[:-2] + a.shape[-2:]), jnp.broadcast_to(b, out.shape)
    flags = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return lax.linalg.triangular_solve(a, b, **flags)
