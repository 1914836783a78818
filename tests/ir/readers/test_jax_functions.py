"""Whatever the installed jax can trace, hlocheck must read and run. A new function fails here."""

import inspect
import re

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax_recipes import GROUPS, MATMUL, REASONS, values  # noqa: E402

from hlocheck import ir, ref  # noqa: E402
from hlocheck.ir.ops import RULES  # noqa: E402


def whole_group(name):
    """One program for a group, since compiling takes far longer than running."""
    library, recipes = GROUPS[name]
    known = [n for n in recipes if n in vars(library)]
    return lambda v: {n: recipes[n](getattr(library, n), v) for n in known}


@pytest.mark.parametrize("group", GROUPS)
def test_the_reference_agrees_with_jit(group):
    function = jax.jit(whole_group(group))
    module = ir.from_jax(function, values())
    ir.verify(module)
    quickly = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    wanted = function.lower(values()).compile(quickly)(values())
    got = jax.tree.unflatten(jax.tree.structure(wanted), ref.run(module, *values()))
    wrong = {
        name: (ours, theirs)
        for name in wanted
        for ours, theirs in zip(
            jax.tree.leaves(got[name]), jax.tree.leaves(wanted[name]), strict=True
        )
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype)
        or not np.allclose(ours, theirs, *((1e-4, 1e-5) if ours.dtype.kind in "fc" else (0, 0)))
    }
    assert not wrong


def test_every_function_has_a_recipe_or_a_reason():
    for library in {library for library, _ in GROUPS.values()}:
        recipes = {name for own, table in GROUPS.values() if own is library for name in table}
        public = {
            name
            for name, value in vars(library).items()
            if name[0] != "_" and callable(value) and not inspect.isclass(value)
        }
        assert public - recipes - set(REASONS) == set()


def test_every_primitive_is_reached_or_has_a_reason():
    def primitives(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from primitives(inner)

    import jax.extend

    groups = [name for name, (library, _) in GROUPS.items() if library in (jax.lax, jax.lax.linalg)]
    reached = {
        p for name in groups for p in primitives(jax.make_jaxpr(whole_group(name))(values()).jaxpr)
    }
    public = {**vars(jax.lax), **vars(jax.lax.linalg)}
    missed = {n for n, p in public.items() if n.endswith("_p") and p.name not in reached}
    assert missed - set(REASONS) == set()


def test_every_opcode_of_jaxlib_is_known():
    from jaxlib import _hlo

    short = {
        "Clz": "count-leading-zeros",
        "Cos": "cosine",
        "Exp": "exponential",
        "Expm1": "exponential-minus-one",
        "Log1p": "log-plus-one",
        "OptimizationBarrier": "opt-barrier",
        "PopulationCount": "popcnt",
        "Sin": "sine",
        "TopK": "topk",
    }
    names = [name[1:] for name in dir(_hlo.HloOpcode) if name[0] == "k"]
    spelled = {short.get(n) or re.sub("(?<=.)([A-Z])", r"-\1", n).lower() for n in names}
    assert len(spelled) > 100 and spelled - set(RULES) == set()


@pytest.mark.skipif(not hasattr(jax.lax, "dot_general_ext"), reason="an older jax")
def test_a_scaled_and_sparse_dot():
    def f(v):
        scaling = jax.lax.BlockScaling(v.y[:, :2], v.m[:, :2], block_stride=[2], block_steps=[1])
        sparsity = jax.lax.StructuredSparsity(v.i[:1], 1, 4)
        return jax.lax.dot_general_ext(
            v.x, v.y[:1], MATMUL, lhs_block_scaling=scaling, rhs_sparsity=sparsity
        )

    v = values()
    lhs = (v.x - v.m[:, [0, 1, 0, 1]]) * v.y[:, [0, 1, 0, 1]]
    rhs = np.where(np.arange(4)[:, None] == v.i[:1], v.y[:1], 0)
    np.testing.assert_allclose(ref.run(ir.from_jax(f, v), *v), lhs @ rhs, 1e-5)
