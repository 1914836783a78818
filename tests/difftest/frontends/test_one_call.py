"""`check` on JAX functions, as their users write them."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.lax.linalg import SvdAlgorithm
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import normal

from hlocheck import difftest, ir, ref
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.backends.base import Traits
from hlocheck.difftest.evidence.identities import routine_of
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ir.values import flatten
from hlocheck.ref.ops.external import CUSTOM_CALLS

check = functools.partial(difftest.check, repeat=1)


def step(params, unused, key, *, x, scale=1.0):
    y = jnp.tanh(x @ params["w"] + params["b"]) * scale + jax.random.uniform(key, (3,))
    return {"loss": y.mean(), "parts": [y, y.argmax()]}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_pytrees_keywords_keys_and_unused_arguments(wrap):
    params = {"w": normal(4, 3).astype(np.float64), "b": jnp.ones(3)}
    kwargs = {"x": normal(5, 4), "scale": 2.0}
    verdict = check(wrap(step), params, normal(7), jax.random.key(1), kwargs=kwargs)
    assert verdict and (verdict.backend, verdict.origin) == ("xla", "own call"), str(verdict)
    names = ["result['loss']", "result['parts'][0]", "result['parts'][1]"]
    assert [x.name for x in verdict.outputs] == names


def test_what_is_no_array_is_static():
    def pool(x, how, axis):
        return getattr(jnp, how)(x, axis)

    jitted = jax.jit(pool, static_argnames=("how", "axis"))
    for function in (pool, jitted):
        verdict = check(function, normal(4, 3), "max", kwargs={"axis": 1}, backend="ref")
        assert verdict and verdict.outputs[0].shape == "f32[4]"


def test_shapes_alone_get_made_up_values():
    shape = jax.ShapeDtypeStruct((4, 3), jnp.float32)
    assert difftest.assert_matches(jax.nn.softmax, shape, backend="ref")
    with pytest.raises(ir.InputError, match="a value for every argument"):
        check(jnp.add, shape, normal(4, 3))


def test_two_functions_are_held_to_each_other():
    assert check(lambda x: x * 2, normal(8), against=lambda x: x + x, backend="ref")
    assert check(lambda x: x * 3, normal(8), against=lambda x: x + x, backend="ref").failure


def test_an_export_takes_its_sizes_from_the_arguments():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: x @ x.T))(shape)
    assert [x.shape for x in check(exported, normal(5, 3), backend="ref").outputs] == ["f32[5,5]"]


def test_sharded_arguments_are_partitioned():
    mesh = Mesh(np.array(jax.devices()[:2]), ("i",))

    def f(a):
        body = lambda a: a + jax.lax.axis_index("i")  # noqa: E731
        return jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(a)

    x = jax.device_put(np.arange(4, dtype=np.float32), NamedSharding(mesh, P("i")))
    assert check(f, x)
    assert ref.run(ir.from_jax(f, x), np.asarray(x)).tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("backend", ["xla", "ref"])
def test_callbacks_run_and_effects_are_ignored(backend, capfd):
    def f(x):
        def trip(total, row):
            jax.debug.print("shown {}", total, ordered=True)
            return total + jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), row), None

        return jax.lax.scan(trip, jnp.float32(0), x)[0]

    assert check(f, normal(3), backend=backend)
    assert "shown" not in capfd.readouterr().out
    text = str(ir.from_jax(f, normal(3)))
    assert check(text, normal(3), backend=backend).verdict == "unsupported"


def test_a_sparse_product():
    a = normal(8, 8)
    assert check(lambda m, x: m @ x, sparse.BCSR.fromdense(a * (a > 0.5)), normal(8, 2))


@dataclass
class Faulty(ReferenceBackend):
    opcode: str = ""

    def run(self, module, device_args):
        def damage(b, op):
            return b.op("negate", b.adopt(op)) if op.opcode == self.opcode else None

        return super().run(rewrite_module(module, damage), device_args)


@pytest.mark.parametrize(
    ("activation", "opcode", "beneath"),
    [(jax.nn.softmax, "divide", "softmax"), (jax.nn.silu, "divide", "silu")],
)
def test_blame_gives_the_users_own_line(activation, opcode, beneath):
    def layer(x):
        return activation(x)

    def model(x):
        return layer(x * 2) + 1

    verdict = check(model, normal(8), backend=Faulty(opcode=opcode))
    assert verdict.source.startswith(f"{__file__}:{inspect.getsourcelines(layer)[1] + 1} ")
    assert beneath in verdict.stack[-1] and "jax/_src/" in verdict.stack[0]


# Factorisations

A = normal(6, 6)
SPD, TALL = A @ A.T + 6 * np.eye(6, dtype=np.float32), normal(2, 7, 4)
COMPLEX = (A + 1j * normal(6, 6, seed=1)).astype(np.complex64)
FACTORISATIONS = {
    "solve": (jnp.linalg.solve, A, normal(6, 2)),
    "cholesky": (jnp.linalg.cholesky, SPD),
    "qr": (jnp.linalg.qr, TALL),
    "pivoted qr": (functools.partial(jax.scipy.linalg.qr, pivoting=True), A),
    "eigh": (jnp.linalg.eigh, COMPLEX),
    "svd": (jnp.linalg.svd, TALL),
    "eig": (jnp.linalg.eig, A),
    "schur": (jax.scipy.linalg.schur, A),
    "hessenberg": (jax.scipy.linalg.hessenberg, A),
    "tridiagonal": (jax.lax.linalg.tridiagonal, SPD),
}


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_lapack_passes_by_its_identities(name):
    verdict = check(*FACTORISATIONS[name])
    assert verdict, str(verdict)


@dataclass
class OtherFactors(ReferenceBackend):
    """Its library changes the arrays that the reference's gives."""

    change: Any = None

    def run(self, module, device_args):
        def rename(b, op):
            if not routine_of(op):
                return None
            target = op.attr("custom_call_target")
            CUSTOM_CALLS[f"other_{target}"] = lambda op, *xs: op.shape.nest(
                self.change(flatten(CUSTOM_CALLS[target](op, *xs)))
            )
            return b.copy(op, op.operands, custom_call_target=f"other_{target}")

        return super().run(rewrite_module(module, rename), device_args)


def scaled(leaves):
    return [x * x.dtype.type(1.01) if x.dtype.kind in "fc" else x for x in leaves]


@pytest.mark.parametrize("name", sorted(FACTORISATIONS.keys() - {"eig"}))
def test_wrong_factors_fail(name):
    verdict = check(*FACTORISATIONS[name], backend=OtherFactors(change=scaled))
    assert verdict.failure and verdict.wrong_op.endswith("custom-call"), str(verdict)


ON_A_GPU = {
    **{k: v for k, v in FACTORISATIONS.items() if k not in ("schur", "hessenberg")},
    "svd by qr": (functools.partial(jax.lax.linalg.svd, algorithm=SvdAlgorithm.QR), TALL[0].T),
    "tridiagonal solve": (jax.lax.linalg.tridiagonal_solve, A[0], SPD.diagonal(), A[1], A),
}


class OtherFactorsOnAGpu(OtherFactors):
    traits = Traits(jax_platform="cuda")


@pytest.mark.parametrize("name", ON_A_GPU)
def test_cusolvers_factors_are_judged_by_the_same_identities(name):
    def nudged(leaves):
        return [x * x.dtype.type(1 + 2**-23) if x.dtype.kind in "fc" else x for x in leaves]

    verdict = check(*ON_A_GPU[name], backend=OtherFactorsOnAGpu(change=nudged))
    assert verdict and any(x.error for x in verdict.outputs), str(verdict)
    verdict = check(*ON_A_GPU[name], backend=OtherFactorsOnAGpu(change=scaled))
    if name == "eig":  # No residual is too large for it, since it is not stable.
        assert {x.reason for x in verdict.outputs} == {"beyond rounding"}
    else:
        assert verdict.failure and verdict.wrong_op.endswith("custom-call"), str(verdict)


@pytest.mark.parametrize("algorithm", [SvdAlgorithm.JACOBI, SvdAlgorithm.QR])
def test_cusolvers_singular_vectors_may_turn_only_in_pairs(algorithm):
    svd = functools.partial(jax.lax.linalg.svd, algorithm=algorithm)
    both = OtherFactorsOnAGpu(change=lambda x: [*x[:2], -x[2], -x[3], x[4]])
    assert check(svd, A, backend=both)
    one = OtherFactorsOnAGpu(change=lambda x: [*x[:2], -x[2], *x[3:]])
    assert "U Σ Vᴴ = A" in str(check(svd, A, backend=one))


def test_other_signs_pass_and_what_follows_is_judged_from_them():
    def f(a):
        return jnp.tanh(jnp.linalg.eigh(a)[1]).cumsum(1)

    turned = OtherFactors(change=lambda x: [x[0] * np.float32([1, -1, 1, -1, -1, 1]), *x[1:]])
    assert [x.evidence for x in check(f, SPD, backend=turned).outputs] == ["steps"]
    unordered = OtherFactors(change=lambda x: [x[0][:, ::-1], x[1][::-1], x[2]])
    assert "rising order" in str(check(f, SPD, backend=unordered))


def test_a_solve_that_is_wrong_only_in_the_whole_module_fails():
    class Wrong(ReferenceBackend):
        def run(self, module, device_args):
            (result,) = super().run(module, device_args)
            return [result if isinstance(result, tuple) else result * np.float32(1.01)]

    assert check(*FACTORISATIONS["solve"], backend=Wrong()).failure == "wrong result"
