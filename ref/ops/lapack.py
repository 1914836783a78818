"""The LAPACK custom calls that JAX emits on CPU, with LAPACK's conventions for their results.

Each routine takes one matrix in f64 or c128; batching and rounding are added when it is registered.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.fields import read_fields
from ..numerics import Array, convert, widest
from .external import register_custom_call
from .linalg import adjoint, cholesky, solve_triangular

Options = dict[str, int]
Routine = Callable[..., list[Any]]


def _routine(names: str, core_rank: int = 2) -> Callable[[Routine], Routine]:
    def register(routine: Routine) -> Routine:
        def batched(op: Instruction, *operands: Array) -> Any:
            config = read_fields(op.attr("backend_config")).items()
            words = {key: value.partition(":")[0].strip() for key, value in config}
            options = {key: int(w) if w.isdigit() else w == "true" for key, w in words.items()}
            results = [np.zeros(leaf.dims, leaf.type.dtype) for leaf in op.shape.leaves()]
            for at in np.ndindex(operands[0].shape[:-core_rank]):
                try:
                    values = routine(options, *(widest(x[at]).copy() for x in operands))
                except np.linalg.LinAlgError:
                    values = [None] * (len(results) - 1) + [1]
                for result, shape, value in zip(results, op.shape.leaves(), values, strict=True):
                    if value is not None:  # None stands for a result that was not asked for.
                        result[at] = convert(np.asarray(value), shape.type)
            return op.shape.nest(results)

        for name in names.split():
            for precision in "sdcz":
                register_custom_call(f"lapack_{precision}{name}_ffi", batched)
        return routine

    return register


def _letter(options: Options, key: str) -> str:
    return chr(options[key])


def _hermitian(options: Options, a: Array) -> Array:
    lower = np.tril(a if _letter(options, "uplo") == "L" else adjoint(a), -1)
    return lower + adjoint(lower) + np.diag(a.diagonal().real)


def _reflector(x: Array) -> tuple[Array, Any, Any]:
    """(v, tau, beta) such that (I - tau v vᴴ)ᴴ x = beta e₁, with v₁ = 1 and beta real."""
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


@_routine("potrf")
def _potrf(options: Options, a: Array) -> list[Any]:
    lower = _letter(options, "uplo") == "L"
    factor, failed = cholesky(a, lower)
    return [factor + (np.triu(a, 1) if lower else np.tril(a, -1)), failed]


@_routine("trsm")
def _trsm(options: Options, a: Array, b: Array, alpha: Array | int = 1) -> list[Any]:
    side, uplo, diag, trans = (_letter(options, key) for key in ("side", "uplo", "diag", "trans_x"))
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[trans]
    return [solve_triangular(a, alpha * b, side == "L", uplo == "L", diag == "U", transpose)]


@_routine("getrf")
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


@_routine("geqrf")
def _geqrf(_: Options, a: Array) -> list[Any]:
    return [a, [_eliminate(a, j, j) for j in range(min(a.shape))]]


@_routine("geqp3")
def _geqp3(_: Options, a: Array, fixed: Array) -> list[Any]:
    order, taus = np.argsort(fixed == 0, kind="stable"), []
    a = a[:, order]
    for j in range(min(a.shape)):
        if j >= np.count_nonzero(fixed):
            pivot = j + int(np.argmax(np.linalg.norm(a[j:, j:], axis=0)))
            a[:, [j, pivot]], order[[j, pivot]] = a[:, [pivot, j]], order[[pivot, j]]
        taus.append(_eliminate(a, j, j))
    return [a, order + 1, taus]


@_routine("orgqr ungqr")
def _orgqr(_: Options, a: Array, taus: Array) -> list[Any]:
    q = np.eye(a.shape[0], a.shape[1], dtype=a.dtype)
    for j in reversed(range(len(taus))):
        v = np.concatenate([[1], a[j + 1 :, j]])
        q[j:] -= taus[j] * np.outer(v, v.conj() @ q[j:])
    return [q]


@_routine("ormqr unmqr")
def _ormqr(options: Options, a: Array, taus: Array, c: Array) -> list[Any]:
    (q,) = _orgqr(options, np.pad(a[:, : len(taus)], [(0, 0), (0, len(a) - len(taus))]), taus)
    q = adjoint(q) if options["transpose"] else q
    return [q @ c if options["left"] else c @ q]


@_routine("gehrd")
def _gehrd(_: Options, a: Array) -> list[Any]:
    return [a, [_eliminate(a, j + 1, j, both_sides=True) for j in range(len(a) - 1)], 0]


@_routine("sytrd hetrd")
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


@_routine("syevd heevd")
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
    """Schur form by deflation: rotate one eigenvector, or one real pair, to the front at a time."""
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
