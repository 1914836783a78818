"""The compiler's factorisations, held to the identities that define them, and its sparse product."""

from functools import partial

import numpy as np
import pytest
from support import hlo

from hlocheck import gpu, ir

LETTERS = {"f32": "s", "f64": "d", "c64": "c", "c128": "z"}
# Each type and each kind of shape once: square, tall, wide, and more rows than a warp has lanes.
PROBLEMS = [("f32", 7, 7), ("c64", 6, 3), ("f64", 2, 5), ("c128", 1, 1), ("f32", 34, 2)]
SQUARES = [("f32", 7), ("c64", 4), ("f64", 1), ("c128", 3)]
each_problem = pytest.mark.parametrize(("type", "m", "n"), PROBLEMS)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def wide(a):
    return a.astype(np.result_type(a, np.float64))


def random(type, *dims, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *dims))
    return parts[0] + 1j * parts[1] if type[0] == "c" else parts[0]


def awkward(type, m, n, hermitian=False):
    """A batch: plain, of rank one, with repeated values, graded, tiny, huge, zero and diagonal."""
    dtype = ir.element_type(type).dtype
    info, a, k = np.finfo(dtype), random(type, m, n), min(m, n)
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    repeated = u * np.resize([2, 2, -1], k) @ (adjoint(u) if hermitian else vh)
    graded = a * np.logspace(-8, 8, m)[:, None] * np.logspace(-8, 8, n)
    tiny, huge = a * float(info.tiny) * 64, a * (float(info.max) / 64)
    batch = np.stack([a, np.ones((m, n)), repeated, graded, tiny, huge, 0 * a, np.eye(m, n)])
    return (batch / 2 + adjoint(batch) / 2 if hermitian else batch).astype(dtype)


def call(device, target, operands, results, **config):
    """`results` has each one's dimensions after the batch's, behind `i` or `r` for its type."""
    element, batch = ir.element_type(operands[0].dtype), operands[0].shape[:-2]
    types = {"i": ir.element_type("s32"), "r": element.component}
    shapes = [
        ir.Shape(types[r[0]], (*batch, *r[1:])) if r[0] in types else ir.Shape(element, batch + r)
        for r in results
    ]
    b = ir.Builder()
    codes = {
        k: f"{ord(v)} : ui8" if isinstance(v, str) else str(v).lower() for k, v in config.items()
    }
    b.op(
        "custom-call",
        *(b.parameter(ir.Shape(ir.element_type(x.dtype), x.shape)) for x in operands),
        shape=ir.Shape.one_or_tuple(shapes),
        custom_call_target=f"lapack_{LETTERS[element.name]}{target}_ffi"
        if target.islower()
        else target,
        backend_config="{" + ", ".join(f"{k} = {v}" for k, v in codes.items()) + "}",
    )
    return gpu.compile(b.module(), device).run(*operands)


def assert_close(got, want, like):
    """For each matrix, within 4 n u of the Frobenius norm."""
    scale = np.abs(wide(want)).max(axis=(-2, -1), keepdims=True, initial=np.finfo(like.dtype).tiny)
    norm = partial(np.linalg.norm, axis=(-2, -1))
    allowed = 2 * max(2, *like.shape[-2:]) * np.finfo(like.dtype).eps * norm(want / scale)
    np.testing.assert_array_less(norm((got - wide(want)) / scale), allowed + 1e-300)


def assert_orthonormal(q):
    identity = np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], q.shape[-1], q.shape[-1]))
    assert_close(adjoint(wide(q)) @ wide(q), identity, q)


def assert_is_lu(a, packed, rows):
    m, k = a.shape[-2], min(a.shape[-2:])
    lower = np.tril(wide(packed), -1)[..., :k] + np.eye(m, k)
    assert_close(lower @ np.triu(packed)[..., :k, :], np.take_along_axis(a, rows[..., None], -2), a)
    assert np.abs(lower).max(initial=0) <= (1.4143 if a.dtype.kind == "c" else 1)


def permutation(pivots, m):
    rows = np.tile(np.arange(m), (len(pivots), 1))
    for order, swaps in zip(rows, pivots, strict=True):
        for step, row in enumerate(swaps):
            order[[step, row]] = order[[row, step]]
    return rows


@each_problem
def test_lu(device, type, m, n):
    a = awkward(type, m, n)
    packed, pivots, info = call(device, "getrf", [a], [(m, n), ("i", min(m, n)), ("i",)])
    assert_is_lu(a, packed, permutation(pivots - 1, m))
    zeros = np.diagonal(packed, axis1=1, axis2=2) == 0
    np.testing.assert_array_equal(info, np.where(zeros.any(1), zeros.argmax(1) + 1, 0))
    assert info[-2] == 1


@each_problem
def test_qr_and_the_products_with_q(device, type, m, n):
    a, k = awkward(type, m, n), min(m, n)
    packed, taus = call(device, "geqrf", [a], [(m, n), (k,)])
    padded = np.concatenate([packed[..., :k], np.zeros((len(a), m, m - k), a.dtype)], -1)
    q = call(device, "ungqr" if type[0] == "c" else "orgqr", [padded, taus], [(m, m)])
    assert_orthonormal(q)
    assert_close(wide(q) @ np.triu(packed), a, a)
    # LAPACK's signs, and no reflection of a column that needs none.
    assert_close(np.triu(packed[:1, :k]), np.linalg.qr(wide(a[:1]), "r"), a)
    assert not taus[-2:].any()


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("transpose", [True, False])
def test_a_product_with_q(device, left, transpose):
    a, c = (
        random("c64", 1, *dims).astype(np.complex64)
        for dims in [(4, 3), (4, 2) if left else (2, 4)]
    )
    stored, taus = np.linalg.qr(a, "raw")
    q = wide(np.linalg.qr(a, "complete")[0])
    q, operands = adjoint(q) if transpose else q, [stored.swapaxes(1, 2), taus, c]
    product = call(device, "unmqr", operands, [c.shape[1:]], left=left, transpose=transpose)
    assert_close(product, q @ c if left else c @ q, c)


def test_pivoted_qr_takes_fixed_columns_and_then_the_longest(device):
    a, fixed = awkward("f32", 6, 5), np.zeros((8, 5), np.int32)
    fixed[0, [2, 4]] = 1
    packed, order, taus = call(device, "geqp3", [a, fixed], [(6, 5), ("i", 5), (5,)])
    q = call(device, "orgqr", [packed, taus], [(6, 5)])
    assert_close(wide(q) @ np.triu(packed[:, :5]), np.take_along_axis(a, order[:, None] - 1, 2), a)
    assert order[0, :2].tolist() == [3, 5]
    assert (np.diff(np.abs(np.diagonal(packed[3:6], axis1=1, axis2=2))) <= 0).all()


@pytest.mark.parametrize(
    ("type", "n", "uplo"), [("f32", 35, "L"), ("c64", 4, "U"), ("c128", 1, "L")]
)
def test_cholesky(device, type, n, uplo):
    x = random(type, n, n)
    good = x @ adjoint(x) + np.eye(n)
    a = np.stack([good, good * 1e-30, good, good]).astype(ir.element_type(type).dtype)
    a[2, -1, -1], a[3, 0, 0] = -1, np.nan
    used = np.tri(n, dtype=bool) if uplo == "L" else np.tri(n, dtype=bool).T
    factor, info = call(device, "potrf", [np.where(used, a, 99)], [(n, n), ("i",)], uplo=uplo)
    assert info.tolist() == [0, 0, n, 1]
    assert (factor[:, ~used] == 99).all()
    lower = np.tril(wide(factor if uplo == "L" else adjoint(factor)))[:2]
    assert_close(lower @ adjoint(lower), a[:2], a)


@pytest.mark.parametrize("options", ["LLNN", "LUCU", "RLTN", "RUNU"])
def test_triangular_solves(device, options):
    config = dict(zip(["side", "uplo", "trans_x", "diag"], options, strict=True))
    a, b = ((random("c64", 2, 3, 3, seed=n) + 4 * np.eye(3)).astype(np.complex64) for n in (0, 1))
    x, used = call(device, "trsm", [a, b], [(3, 3)], **config), wide(a)
    used = np.tril(used) if config["uplo"] == "L" else np.triu(used)
    used = np.where(np.eye(3), 1, used) if config["diag"] == "U" else used
    used = {"N": used, "T": used.swapaxes(1, 2), "C": adjoint(used)}[config["trans_x"]]
    assert_close(used @ x if config["side"] == "L" else x @ used, b, a)


def assert_is_eigh(a, vectors, values):
    assert_orthonormal(vectors)
    assert_close(wide(vectors) * values[..., None, :] @ adjoint(wide(vectors)), a, a)
    assert (values[..., :-1] <= values[..., 1:]).all()


@pytest.mark.parametrize(("type", "n"), SQUARES)
def test_eigh_reads_one_triangle(device, type, n):
    a, uplo = awkward(type, n, n, hermitian=True), "LU"[type[0] == "c"]
    given = np.where(np.tri(n) if uplo == "L" else np.tri(n).T, a, np.nan)
    target, results = "heevd" if type[0] == "c" else "syevd", [(n, n), ("r", n), ("i",)]
    vectors, values, info = call(device, target, [given], results, mode="V", uplo=uplo)
    assert_is_eigh(a, vectors, values)
    assert not info.any()


def svd(device, a, mode):
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    vectors = [(m, k), (k, n)] if mode == "S" else [(m, m), (n, n)]
    return call(device, "gesdd", [a], [(m, n), ("r", k), *vectors, ("i",)], mode=mode)[1:]


def assert_is_svd(a, values, u, vh):
    k = values.shape[-1]
    assert_orthonormal(u), assert_orthonormal(adjoint(vh))
    assert_close(wide(u[..., :k]) * values[..., None, :] @ vh[..., :k, :], a, a)
    assert (values[..., :-1] >= values[..., 1:]).all()
    assert (values >= 0).all()


@pytest.mark.parametrize(
    ("type", "m", "n", "mode"), [(*p, x) for p, x in zip(PROBLEMS, "AAASS", strict=True)]
)
def test_svd(device, type, m, n, mode):
    *factors, info = svd(device, a := awkward(type, m, n), mode)
    assert_is_svd(a, *factors)
    assert not info.any()


def test_singular_values_alone(device):
    a = awkward("f32", 3, 4)
    assert_close(svd(device, a, "N")[0][..., None], np.linalg.svd(wide(a))[1][..., None], a)


def test_what_is_not_finite_ends_and_spoils_only_its_own_matrix(device):
    a = np.stack([np.eye(3, dtype=np.float32)] * 3)
    a[1, 1, 0], a[2, 2, 2] = np.nan, np.inf
    eigh = call(device, "syevd", [a], [(3, 3), ("r", 3), ("i",)], mode="V", uplo="L")
    for *factors, info in (eigh, svd(device, a, "A")):
        assert info.tolist() == [0, 1, 1]
        assert all(np.isfinite(x[0]).all() and np.isnan(x[1:]).all() for x in factors)
    packed, pivots, _ = call(device, "getrf", [a * np.float32(np.nan)], [(3, 3), ("i", 3), ("i",)])
    assert (np.isnan(packed).all(), pivots.tolist()) == (True, [[1, 2, 3]] * 3)
    assert np.isnan(call(device, "geqrf", [a], [(3, 3), (3,)])[0][1, 0, 0])


def test_empty_problems(device):
    values, u, vh, info = svd(device, np.zeros((2, 0, 3), np.float32), "A")
    assert (values.shape, u.shape, info.tolist()) == ((2, 0), (2, 0, 0), [0, 0])
    assert_orthonormal(vh)
    none, results = np.zeros((0, 0), np.float32), [(0, 0), ("r", 0), ("i",)]
    assert call(device, "syevd", [none], results, mode="V", uplo="L")[2] == 0
    assert call(device, "getrf", [np.zeros((0, 2, 2))], [(2, 2), ("i", 2), ("i",)])[2].shape == (0,)


def test_xlas_own_targets(device):
    a = awkward("f32", 3, 3, hermitian=True)
    packed, pivots, rows = call(device, "LuDecomposition", [a], [(3, 3), ("i", 3), ("i", 3)])
    assert_is_lu(a, packed, rows)
    np.testing.assert_array_equal(rows, permutation(pivots, 3))
    stored = call(device, "Qr", [a], [(3, 3), (3,)])
    q = call(device, "ProductOfElementaryHouseholderReflectors", stored, [(3, 3)])
    assert_close(wide(q) @ np.triu(stored[0]), a, a)
    text = 'a = f32[8,3,3] parameter(0)\nr = (f32[8,3,3], f32[8,3]) custom-call(a), custom_call_target="Eigh", backend_config="0,1,15,1e-5"'
    assert_is_eigh(a, *gpu.compile(hlo(text), device).run(np.triu(a)))


@pytest.mark.parametrize(
    ("target", "results", "config", "reason"),
    [
        ("getrf", [(2, 3), ("i", 3), ("i",)], {}, r"must take \(f32\[2,3\]\) and give .*s32\[2\]"),
        ("potrf", [(2, 3), ("i",)], {}, "needs uplo = 76 or 85"),
        ("geev", [(2, 3)], {}, "no kernel is registered"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(device, target, results, config, reason):
    with pytest.raises(ir.UnsupportedError, match=reason):
        call(device, target, [np.zeros((2, 3), np.float32)], results, **config)


@pytest.mark.parametrize(
    ("type", "index", "columns"), [("f32", "s32", ",2"), ("c128", "s64", ""), ("s32", "s32", "")]
)
def test_the_sparse_product_skips_padding(device, type, index, columns):
    text = f"""v = {type}[6] parameter(0)
        starts = {index}[4] constant({{0, 2, 2, 5}})
        columns = {index}[6] constant({{3, 0, 1, 1, 4, 0}})
        x = {type}[4{columns}] parameter(1)
        r = {type}[3{columns}] custom-call(v, starts, columns, x), custom_call_target="cpu_csr_sparse_dense_ffi" """
    dtype = ir.element_type(type).dtype
    x = np.arange(1, 9 if columns else 5).reshape((4, 2) if columns else 4).astype(dtype)
    product = gpu.compile(hlo(text), device).run(np.arange(1, 7).astype(dtype), x)
    np.testing.assert_array_equal(product, np.array([[2, 0, 0, 1], [0] * 4, [0, 7, 0, 0]]) @ x)


def test_what_the_installed_jax_emits(device):
    """Each result is free of the factors' signs, and JAX's own is the expected one."""
    jax = pytest.importorskip("jax")
    from jax.experimental import sparse

    linalg = jax.numpy.linalg

    def everything(a, matrix):
        positive = a @ a.T + np.eye(3, dtype=np.float32)
        (w, v), (q, r) = linalg.eigh(positive), linalg.qr(a.T)
        factored = linalg.cholesky(positive), linalg.solve(positive, a), linalg.pinv(a)
        return *factored, w, v * w @ v.T, q, r, matrix @ a.T

    a = random("f32", 3, 4).astype(np.float32)
    args = a, sparse.BCSR.fromdense(a * (a > 0), nse=11)
    results = gpu.compile(ir.from_jax(everything, *args), device).run(
        *map(np.asarray, jax.tree.leaves(args))
    )
    for got, want in zip(results, jax.jit(everything)(*args), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
