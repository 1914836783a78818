"""Judges a factorisation by what defines it, since its factors are not unique.

Each rule takes one matrix's operands and results in f64 or c128, and gives the relative residual of
each identity.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction
from ...ir.fields import read_fields
from ...ir.values import flatten
from ...ref.numerics import Array, convert, type_of, widest
from ...ref.ops.linalg import adjoint
from ..bounds.interval import unit_roundoff
from .measures import norm, relative

_HONEST, _ALLOWED = 16, 200
"""The residuals that prove a result and that refute one, in unit roundoffs times √n and times n.
LAPACK's own tests allow 60 n."""

Options = dict[str, str]
Residuals = Iterator[tuple[str, float]]
_RULES: dict[str, Callable[..., Residuals]] = {}
_FREE_LEAVES = {
    **dict.fromkeys(["geqrf", "geqp3", "gehrd", "sytrd", "hetrd", "geev", "gees"], range(8)),
    **dict.fromkeys(["syevd", "heevd"], (0,)),
    **dict.fromkeys(["gesdd", "gesvd"], (0, 2, 3)),
}
"""The results for which there is more than one right value."""
_TWINS = {
    **{f"solver_{x}_ffi": x for x in "potrf getrf geqrf orgqr ormqr sytrd syevd".split()},
    **{f"solver_{x}_ffi": "gesvd" for x in "gesvd gesdd gesvdj gesvdp".split()},
    **dict.fromkeys(["hybrid_eig_real", "hybrid_eig_comp"], "geev"),
    "hybrid_geqp3": "geqp3",
    "sparse_gtsv2_ffi": "gtsv",
}
"""LAPACK's name for each of JAX's targets on a GPU, which start with `cu` or `hip`."""


def _defines(routines: str) -> Callable[[Callable[..., Residuals]], Callable[..., Residuals]]:
    return lambda rule: _RULES.update(dict.fromkeys(routines.split(), rule)) or rule


def _gpu_name(op: Instruction) -> str:
    return re.sub("^(cu|hip)", "", op.attr("custom_call_target") or "")


def routine_of(op: Instruction) -> str | None:
    found = re.fullmatch(r"lapack_[sdcz](\w+)_ffi", str(op.attr("custom_call_target")))
    return found[1] if found else _TWINS.get(_gpu_name(op))


def _is_set(op: Instruction, option: str) -> bool:
    return read_fields(op.attr("backend_config")).get(option) == "true"


def _as_in_lapack(op: Instruction, result: Any) -> list[Array]:
    """Return the leaves as LAPACK arranges them.

    A GPU's SVD may give V for Vᴴ, or swap U and Vᴴ. This function is its own inverse.
    """
    leaves = flatten(result)
    if routine_of(op) == "gesvd" and leaves[3].ndim > 1:
        if _gpu_name(op) in ("solver_gesvdj_ffi", "solver_gesvdp_ffi"):
            leaves[3] = adjoint(leaves[3])
        elif _is_set(op, "transposed"):
            leaves[2:4] = leaves[3], leaves[2]
    return leaves


def free_leaves(op: Instruction) -> Sequence[int]:
    return _FREE_LEAVES.get(routine_of(op) or "", ())


def has_free_signs(op: Instruction) -> bool:
    return routine_of(op) in ("syevd", "heevd", "gesdd", "gesvd")


def aligned(op: Instruction, result: Any, like: Any) -> Any:
    """Give the vectors of an eigendecomposition or an SVD the phases of another's."""
    leaves, others = _as_in_lapack(op, result), _as_in_lapack(op, like)
    for n in (n for n in free_leaves(op) if n or len(leaves) == 3):
        x, axis = leaves[n], -1 if n == 3 else -2
        overlap = (x.conj() * others[n]).sum(axis, keepdims=True)
        leaves[n] = convert(x * np.where(overlap == 0, 1, overlap / np.abs(overlap)), type_of(x))
    return op.shape.nest(_as_in_lapack(op, tuple(leaves)))


def _apart(x: Array, y: Array, size: Array | None = None) -> float:
    return (
        relative(norm(x - y), norm(y if size is None else size))
        if np.isfinite(x - y).all()
        else 1.0
    )


def _orthogonality(q: Array) -> tuple[str, float]:
    return "orthogonality", _apart(adjoint(q) @ q, np.eye(q.shape[1]))


def _triangle(options: Options, a: Array) -> Array:
    return np.tril(a) if options["uplo"] == "L" else np.triu(a)


def _hermitian(options: Options, a: Array) -> Array:
    half = _triangle(options, a) - np.diag(a.diagonal())
    return half + adjoint(half) + np.diag(a.diagonal().real)


def _reflections(packed: Array, taus: Array, offset: int = 0) -> Array:
    """Multiply the reflections out. Reflection j is stored below row j + offset of column j."""
    q = np.eye(len(packed), dtype=packed.dtype)
    for j in reversed(range(len(taus))):
        v = np.concatenate([[1], packed[j + offset + 1 :, j]])
        q[j + offset :] -= taus[j] * np.outer(v, v.conj() @ q[j + offset :])
    return q


@_defines("potrf")
def _cholesky(options: Options, given: Any, got: Any, _: Any) -> Residuals:
    lower = _triangle(options, got[0]) if options["uplo"] == "L" else adjoint(np.triu(got[0]))
    yield "L Lᴴ = A", _apart(lower @ adjoint(lower), _hermitian(options, given[0]))
    yield "a positive diagonal", _apart(lower.diagonal(), np.abs(lower.diagonal()))


@_defines("trsm")
def _triangular_solve(options: Options, given: Any, got: Any, _: Any) -> Residuals:
    a, b = _triangle(options, given[0]), given[1] * math.prod(given[2:])
    if options["diag"] == "U":
        np.fill_diagonal(a, 1)
    a, x = {"N": a, "T": a.T, "C": adjoint(a)}[options["trans_x"]], got[0]
    a, x, b = (a, x, b) if options["side"] == "L" else (a.T, x.T, b.T)
    sizes = np.abs(a) @ np.abs(x) + np.abs(b)
    yield "A X = B", max(map(_apart, (a @ x).T, b.T, sizes.T), default=0)


@_defines("getrf")
def _lu(_: Options, given: Any, got: Any, __: Any) -> Residuals:
    a, (packed, pivots, *_rest), k = given[0].copy(), got, min(given[0].shape)
    rows = pivots.astype(int) - 1
    if not ((np.arange(k) <= rows) & (rows < len(a))).all():
        yield "pivots in range", 1
        return
    for j, row in enumerate(rows):
        a[[j, row]] = a[[row, j]]
    lower, upper = np.tril(packed[:, :k], -1) + np.eye(len(a), k), np.triu(packed[:k])
    yield "P A = L U", _apart(lower @ upper, a, np.abs(lower) @ np.abs(upper))
    largest = math.sqrt(2) if np.iscomplexobj(a) else 1
    yield "partial pivoting", float(np.abs(lower).max(initial=0)) / largest - 1


@_defines("geqrf geqp3")
def _qr(_: Options, given: Any, got: Any, __: Any) -> Residuals:
    a, q, r = given[0], _reflections(got[0], got[-1]), np.triu(got[0])
    if len(got) == 3:
        if sorted(order := got[1].astype(int) - 1) != list(range(a.shape[1])):
            yield "a permutation of the columns", 1
            return
        a, sizes = a[:, order], np.abs(r.diagonal())[np.count_nonzero(given[1]) :]
        # LAPACK updates the columns' norms, which keeps only half of their digits.
        yield "a falling diagonal", _apart(sizes, -np.sort(-sizes), r) ** 2
    yield "Q R = A", _apart(q @ r, a)
    yield _orthogonality(q)


@_defines("orgqr ungqr ormqr unmqr")
def _unique(_: Options, __: Any, got: Any, wanted: Any) -> Residuals:
    yield "the product of the reflections", _apart(got[0], wanted[0])


@_defines("gehrd")
def _hessenberg(_: Options, given: Any, got: Any, __: Any) -> Residuals:
    q = _reflections(got[0], got[1], 1)
    yield "Q H Qᴴ = A", _apart(q @ np.triu(got[0], -1) @ adjoint(q), given[0])
    yield _orthogonality(q)


@_defines("sytrd hetrd")
def _tridiagonal(options: Options, given: Any, got: Any, _: Any) -> Residuals:
    turned = slice(None, None, 1 if options["uplo"] == "L" else -1)
    diagonal, beside, taus = (x[turned] for x in got[1:4])
    q = _reflections(got[0][turned, turned], taus, 1)
    t = np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)
    yield "Q T Qᴴ = A", _apart(q @ t @ adjoint(q), _hermitian(options, given[0])[turned, turned])
    yield _orthogonality(q)


@_defines("syevd heevd")
def _eigh(options: Options, given: Any, got: Any, wanted: Any) -> Residuals:
    vectors, values = got[:2]
    yield "the eigenvalues, in rising order", _apart(values, wanted[1])
    if options["mode"] == "V":
        yield (
            "V Λ Vᴴ = A",
            _apart(vectors * values @ adjoint(vectors), _hermitian(options, given[0])),
        )
        yield _orthogonality(vectors)


@_defines("gesdd gesvd")
def _svd(options: Options, given: Any, got: Any, wanted: Any) -> Residuals:
    values, u, vh = got[1:4]
    yield "the singular values, in falling order", _apart(values, wanted[1])
    if options["mode"] != "N":
        yield "U Σ Vᴴ = A", _apart(u[:, : len(values)] * values @ vh[: len(values)], given[0])
        yield from map(_orthogonality, (u, adjoint(vh)))


def _spectrum(a: Array, values: Array) -> tuple[str, float]:
    """Check that each value is an eigenvalue of a nearby matrix, and that none is missing."""
    nearest = [np.linalg.svd(a - value * np.eye(len(a)), compute_uv=False)[-1] for value in values]
    return "the eigenvalues", _apart(
        np.array([*nearest, values.sum() - np.trace(a)]), np.zeros(1), a
    )


@_defines("geev")
def _eig(options: Options, given: Any, got: Any, _: Any) -> Residuals:
    a, (left, right) = given[0], got[-3:-1]
    values = got[0] if np.iscomplexobj(a) else got[0] + 1j * got[1]
    yield _spectrum(a, values)
    for key, matrix, vectors, roots in (
        ("compute_left", adjoint(a), left, values.conj()),
        ("compute_right", a, right, values),
    ):
        if options[key] == "V":
            yield "A v = λ v", _apart(matrix @ vectors, vectors * roots, a)
            yield "vectors of length 1", _apart(np.linalg.norm(vectors, axis=0), np.ones(len(a)))


@_defines("gees")
def _schur(options: Options, given: Any, got: Any, _: Any) -> Residuals:
    a, (t, q) = given[0], got[:2]
    yield _spectrum(a, got[2] if np.iscomplexobj(a) else got[2] + 1j * got[3])
    yield "a triangular form", _apart(t, np.triu(t, 0 if np.iscomplexobj(a) else -1))
    if options.get("mode") != "N":
        yield "Q T Qᴴ = A", _apart(q @ t @ adjoint(q), a)
        yield _orthogonality(q)


@_defines("gtsv")
def _tridiagonal_solve(_: Options, given: Any, got: Any, __: Any) -> Residuals:
    below, diagonal, above, b = given
    a = np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1)
    x = got[3] if got[1:] else got[0]
    yield "A X = B", _apart(a @ x, b, np.abs(a) @ np.abs(x))


def _rule_and_options(op: Instruction) -> tuple[str | None, Options]:
    side = {"uplo": "L" if op.attr("lower") else "U"}
    if op.opcode == "cholesky":
        return "potrf", side
    if op.opcode == "triangular-solve":
        return "trsm", side | {
            "side": "L" if op.attr("left_side") else "R",
            "diag": "U" if op.attr("unit_diagonal") else "N",
            "trans_x": op.attr("transpose_a")[0].replace("A", "C"),
        }
    if _gpu_name(op) in _TWINS:
        return routine_of(op), {
            "uplo": "UL"[_is_set(op, "lower")],
            "mode": "NV"[routine_of(op) == "syevd" or _is_set(op, "compute_uv")],
            **{f"compute_{side}": "NV"[_is_set(op, side)] for side in ("left", "right")},
        }
    config = re.findall(r"(\w+) = (\d+)", str(op.attr("backend_config")))
    return routine_of(op), {key: chr(int(code) % 128) for key, code in config}


class Residual(NamedTuple):
    """The worst residual over a batch of matrices."""

    identity: str
    error: float
    honest: float
    allowed: float


def worst_residual(op: Instruction, operands: Any, actual: Any, expected: Any) -> Residual | None:
    """Return the worst residual, or None if the op or one of its matrices cannot be checked."""
    routine, options = _rule_and_options(op)
    if routine not in _RULES:
        return None
    rank, element = 1 if routine == "gtsv" else 2, op.shape.leaves()[0].type
    batch, order = operands[0].shape[:-rank], max(operands[0].shape[-rank:])
    limit, unit, worst = 2.0 ** (element.finfo.maxexp // 2), unit_roundoff(element), ("", 0.0)
    groups = flatten(tuple(operands)), _as_in_lapack(op, actual), _as_in_lapack(op, expected)
    for at in np.ndindex(batch):
        given, got, wanted = (
            [widest(x[at] if x.ndim >= len(batch) else x).copy() for x in group] for group in groups
        )
        has_status = op.shape.leaves()[-1].type.is_integer
        sizes = [np.abs(x).max(initial=0) for x in (*given, wanted[0])]
        if not all(size == 0 or 1 / limit < size < limit for size in sizes):
            return None
        if has_status and routine != "getrf" and (got[-1] or wanted[-1]):
            return None
        finite = [np.nan_to_num(x, nan=limit, posinf=limit, neginf=-limit) for x in got]
        for identity, error in _RULES[routine](options, given, finite, wanted):
            worst = (identity, error) if not error <= worst[1] else worst
        if has_status and bool(got[-1]) != (routine == "getrf" and not got[0].diagonal().all()):
            worst = "a status that says whether U is singular", 1.0
    # A solve by inverted blocks, and a general eigenproblem after balancing, are less stable.
    is_stable = op.opcode == "custom-call" and routine != "geev"
    allowed = _ALLOWED * order * unit if is_stable else math.inf
    error = worst[1] if math.isfinite(worst[1]) else 1.0
    return Residual(worst[0], error, _HONEST * math.sqrt(max(order, 1)) * unit, allowed)
