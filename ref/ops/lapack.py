"""The LAPACK custom calls that JAX emits, and their twins on GPUs, with LAPACK's conventions.

Each routine takes one matrix in f64 or c128; batching and rounding are added when it is registered.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import Instruction, Shape
from ...ir.fields import read_fields, unquoted
from ..numerics import Array, convert, widest
from .external import CUSTOM_CALLS, register_custom_call
from .linalg import adjoint, cholesky, solve_triangular

Options = dict[str, int]
Routine = Callable[..., list[Any]]


def _routine(names: str, on_gpus: str = "", core_rank: int = 2) -> Callable[[Routine], Routine]:
    """Register a routine. `on_gpus` lists its GPU targets, without their `cu` or `hip` prefix."""

    def register(routine: Routine) -> Routine:
        def batched(op: Instruction, *operands: Array) -> Any:
            config = read_fields(op.attr("backend_config")).items()
            words = {key: value.partition(":")[0].strip() for key, value in config}
            options = {key: int(w) if w.isdigit() else w == "true" for key, w in words.items()}
            options.setdefault("uplo", ord("L" if options.get("lower") else "U"))
            results = [np.zeros(leaf.dims, leaf.type.dtype) for leaf in op.shape.leaves()]
            for at in np.ndindex(operands[0].shape[:-core_rank]):
                try:
                    values = routine(
                        options, *(widest(x[at] if x.ndim else x).copy() for x in operands)
                    )
                except np.linalg.LinAlgError:
                    values = [None] * (len(results) - 1) + [1]
                for result, shape, value in zip(results, op.shape.leaves(), values, strict=True):
                    if value is not None:  # None stands for a result that was not asked for.
                        result[at] = convert(np.asarray(value), shape.type)
            return op.shape.nest(results)

        for name in names.split():
            for precision in "sdcz":
                register_custom_call(f"lapack_{precision}{name}_ffi", batched)
        for name in on_gpus.split():
            for platform in ("cu", "hip"):
                register_custom_call(platform + name, batched)
        return routine

    return register


def _letter(options: Options, key: str) -> str:
    return chr(options[key])


def _hermitian(options: Options, a: Array) -> Array:
    lower = np.tril(a if _letter(options, "uplo") == "L" else adjoint(a), -1)
    return lower + adjoint(lower) + np.diag(a.diagonal().real)


def _reflector(x: Array) -> tuple[Array, Any, Any]:
    """Return (v, tau, beta) such that (I - tau v vᴴ)ᴴ x = beta e₁, with v₁ = 1 and beta real."""
    if not x[1:].any() and x[0].imag == 0:
        return np.eye(len(x), dtype=x.dtype)[0], 0, x[0].real
    beta = -np.copysign(np.linalg.norm(x), x[0].real)
    return np.concatenate([[1], x[1:] / (x[0] - beta)]), (beta - x[0]) / beta, beta


def _eliminate(a: Array, row: int, column: int, both_sides: bool = False) -> Any:
    """Zero `column` below `row` by a reflection, store its vector there, and return its tau."""
    v, tau, beta = _reflector(a[row:, column])
    if both_sides:
        a[:, row:] -= tau * np.outer(a[:, row:] @ v, v.conj())
    a[row:, column + 1 :] -= np.conj(tau) * np.outer(v, v.conj() @ a[row:, column + 1 :])
    a[row, column], a[row + 1 :, column] = beta, v[1:]
    return tau


@_routine("potrf", "solver_potrf_ffi")
def _potrf(options: Options, a: Array) -> list[Any]:
    lower = _letter(options, "uplo") == "L"
    factor, failed = cholesky(a, lower)
    return [factor + (np.triu(a, 1) if lower else np.tril(a, -1)), failed]


@_routine("trsm")
def _trsm(options: Options, a: Array, b: Array, alpha: Array | int = 1) -> list[Any]:
    side, uplo, diag, trans = (_letter(options, key) for key in ("side", "uplo", "diag", "trans_x"))
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[trans]
    return [solve_triangular(a, alpha * b, side == "L", uplo == "L", diag == "U", transpose)]


@_routine("getrf", "solver_getrf_ffi")
def _getrf(_: Options, a: Array) -> list[Any]:
    pivots, singular = [], 0
    for j in range(min(a.shape)):
        pivot = j + int(np.argmax(np.abs(a[j:, j].real) + np.abs(a[j:, j].imag)))
        pivots.append(pivot + 1)
        a[[j, pivot]] = a[[pivot, j]]
        if a[j, j] == 0:
            singular = singular or j + 1
            continue
        a[j + 1 :, j] /= a[j, j]
        a[j + 1 :, j + 1 :] -= np.outer(a[j + 1 :, j], a[j, j + 1 :])
    return [a, pivots, singular]


@_routine("geqrf", "solver_geqrf_ffi")
def _geqrf(_: Options, a: Array) -> list[Any]:
    return [a, [_eliminate(a, j, j) for j in range(min(a.shape))]]


@_routine("geqp3", "hybrid_geqp3")
def _geqp3(_: Options, a: Array, fixed: Array) -> list[Any]:
    order, taus = np.argsort(fixed == 0, kind="stable"), []
    a = a[:, order]
    for j in range(min(a.shape)):
        if j >= np.count_nonzero(fixed):
            pivot = j + int(np.argmax(np.linalg.norm(a[j:, j:], axis=0)))
            a[:, [j, pivot]], order[[j, pivot]] = a[:, [pivot, j]], order[[pivot, j]]
        taus.append(_eliminate(a, j, j))
    return [a, order + 1, taus]


@_routine("orgqr ungqr", "solver_orgqr_ffi")
def _orgqr(_: Options, a: Array, taus: Array) -> list[Any]:
    q = np.eye(a.shape[0], a.shape[1], dtype=a.dtype)
    for j in reversed(range(len(taus))):
        v = np.concatenate([[1], a[j + 1 :, j]])
        q[j:] -= taus[j] * np.outer(v, v.conj() @ q[j:])
    return [q]


@_routine("ormqr unmqr", "solver_ormqr_ffi")
def _ormqr(options: Options, a: Array, taus: Array, c: Array) -> list[Any]:
    (q,) = _orgqr(options, np.pad(a[:, : len(taus)], [(0, 0), (0, len(a) - len(taus))]), taus)
    q = adjoint(q) if options["transpose"] else q
    return [q @ c if options["left"] else c @ q]


@_routine("gehrd")
def _gehrd(_: Options, a: Array) -> list[Any]:
    return [a, [_eliminate(a, j + 1, j, both_sides=True) for j in range(len(a) - 1)], 0]


@_routine("sytrd hetrd", "solver_sytrd_ffi")
def _sytrd(options: Options, a: Array) -> list[Any]:
    # The upper form is the lower form of the matrix read from its last corner.
    turned = slice(None, None, 1 if _letter(options, "uplo") == "L" else -1)
    reduced, taus, _ = _gehrd(options, _hermitian(options, a)[turned, turned].copy())
    diagonal, off_diagonal = reduced.diagonal().real, reduced.diagonal(-1).real
    packed = np.tril(reduced, -1) + np.diag(diagonal) + np.triu(a[turned, turned], 1)
    return [packed[turned, turned], diagonal[turned], off_diagonal[turned], taus[turned], 0]


@_routine("gesdd gesvd")
def _gesdd(options: Options, a: Array) -> list[Any]:
    mode = _letter(options, "mode")
    u, values, vh = np.linalg.svd(a, full_matrices=mode == "A")
    return [a, values, None, None, 0] if mode == "N" else [a, values, u, vh, 0]


@_routine("syevd heevd", "solver_syevd_ffi")
def _syevd(options: Options, a: Array) -> list[Any]:
    values, vectors = np.linalg.eigh(a, "L" if _letter(options, "uplo") == "L" else "U")
    return [vectors, values, 0]


@_routine("geev")
def _geev(options: Options, a: Array) -> list[Any]:
    values, right = np.linalg.eig(a)
    left = None
    if _letter(options, "compute_left") == "V":
        left = adjoint(np.linalg.pinv(right))
        left /= np.linalg.norm(left, axis=0)
    parts = [values] if a.dtype.kind == "c" else [np.real(values), np.imag(values)]
    return [*parts, left, right if _letter(options, "compute_right") == "V" else None, 0]


@_routine("gees")
def _gees(_: Options, a: Array) -> list[Any]:
    """Find the Schur form by rotating one eigenvector or real pair to the front at a time."""
    q, values = np.eye(len(a), dtype=a.dtype), []
    while (j := len(values)) < len(a):
        roots, vectors = np.linalg.eig(a[j:, j:])
        basis = vectors[:, :1] if a.dtype.kind == "c" else np.real(vectors[:, :1])
        if a.dtype.kind != "c" and roots[0].imag:
            # Parts of equal length make the block's diagonal entries equal, as LAPACK's are.
            vector = vectors[:, 0] * np.exp(-0.5j * np.angle(vectors[:, 0] @ vectors[:, 0]))
            basis = np.stack([np.real(vector), np.imag(vector)], 1)
        width, rotation = basis.shape[1], np.linalg.qr(basis, "complete")[0]
        a[j:], q[:, j:] = adjoint(rotation) @ a[j:], q[:, j:] @ rotation
        a[:, j:] = a[:, j:] @ rotation
        a[j + width :, j : j + width] = 0
        values += list(roots[:width])
    parts = [values] if a.dtype.kind == "c" else [np.real(values), np.imag(values)]
    return [a, q, *parts, 0, 0]


@_routine("gtsv", core_rank=1)
def _gtsv(_: Options, below: Array, diagonal: Array, above: Array, b: Array) -> list[Any]:
    a = np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1)
    return [below, diagonal, above, np.linalg.solve(a, b), 0]


@_routine("", "sparse_gtsv2_ffi", core_rank=1)
def _gtsv2(options: Options, *operands: Array) -> list[Any]:
    return _gtsv(options, *operands)[3:4]


@_routine("", "solver_gesvd_ffi solver_gesdd_ffi")
def _gesvd(options: Options, a: Array) -> list[Any]:
    mode = "N" if not options["compute_uv"] else "A" if options["full_matrices"] else "S"
    a, values, u, vh, info = _gesdd({"mode": ord(mode)}, a)
    return [a, values, *((vh, u) if options.get("transposed") else (u, vh)), info]


@_routine("", "solver_gesvdj_ffi solver_gesvdp_ffi")
def _gesvdj(options: Options, a: Array) -> list[Any]:
    a, values, u, vh, info = _gesvd(options, a)
    return [a, values, u, None if vh is None else adjoint(vh), info]


@_routine("", "hybrid_eig_real hybrid_eig_comp")
def _hybrid_eig(options: Options, a: Array) -> list[Any]:
    return _geev({f"compute_{side}": ord("NV"[options[side]]) for side in ("left", "right")}, a)


@_routine("", "solver_geev_ffi")
def _packed_geev(_: Options, a: Array) -> list[Any]:
    """Compute eigenvectors.

    For a real matrix, a conjugate pair is stored as the parts of the first.
    """
    values, right = np.linalg.eig(a)
    if a.dtype.kind != "c":
        right = np.where(np.imag(values) < 0, -np.imag(right), np.real(right))
    return [a, values, None, right, 0]


@_routine("", "solver_syrk_ffi")
def _syrk(options: Options, a: Array, c: Array, alpha: Array, beta: Array) -> list[Any]:
    a = a.T if options["transpose"] else a
    return [np.tril(alpha * a @ a.T + (beta * c if beta else 0)) + np.triu(c, 1)]


@_routine("", "_cholesky_update_ffi")
def _cholesky_update(_: Options, r: Array, w: Array) -> list[Any]:
    upper = np.linalg.qr(np.vstack([np.triu(r), w]), "r")
    return [upper * np.where(np.diag(upper) < 0, -1, 1)[:, None], None]


def _permutation(pivots: Array, dims: tuple[int, ...]) -> Array:
    result = np.broadcast_to(np.arange(dims[-1], dtype=np.int32), dims).copy()
    for *at, row in np.ndindex(pivots.shape):
        order, other = result[tuple(at)], pivots[(*at, row)]
        if 0 <= other < len(order):
            order[[row, other]] = order[[other, row]]
    return result


def _lu_decomposition(op: Instruction, a: Array) -> tuple[Array, ...]:
    factors, pivots, order = op.shape.elements
    as_lapack = replace(
        op, shape=Shape.tuple_of([factors, pivots, order.with_dims(order.dims[:-1])])
    )
    lu, rows, _ = CUSTOM_CALLS["lapack_sgetrf_ffi"](as_lapack, a)
    return lu, rows - 1, _permutation(rows - 1, order.dims)


def _eigh(op: Instruction, a: Array) -> tuple[Array, ...]:
    """Run XLA's `Eigh`, whose config is `lower,sort,iterations,tolerance`."""
    is_lower = unquoted(op.attr("backend_config") or "1").startswith("1")
    values, vectors = np.linalg.eigh(widest(a), "L" if is_lower else "U")
    return convert(vectors, op.shape.elements[0].type), convert(values, op.shape.elements[1].type)


for _platform in ("cu", "hip"):
    register_custom_call(
        f"{_platform}_lu_pivots_to_permutation", lambda op, x: _permutation(x, op.shape.dims)
    )
# XLA's own calls, which JAX emits for a TPU.
register_custom_call("Qr", CUSTOM_CALLS["lapack_sgeqrf_ffi"])
register_custom_call("ProductOfElementaryHouseholderReflectors", CUSTOM_CALLS["lapack_sorgqr_ffi"])
register_custom_call("LuDecomposition", _lu_decomposition)
register_custom_call("Eigh", _eigh)
