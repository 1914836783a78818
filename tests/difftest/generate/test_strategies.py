"""The Hypothesis strategies: what shrinks, what prints, and the building blocks."""

import random

import numpy as np
import pytest
from hypothesis import Phase, event, example, find, given, settings, target
from hypothesis.database import InMemoryExampleDatabase

from hlocheck import difftest, ir, ref
from hlocheck.difftest import Example
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.generate import engine
from hlocheck.difftest.generate.choices import SeededChoices
from hlocheck.difftest.generate.recipe import draw_module, numbered_example
from hlocheck.difftest.generate.swarm import Scope
from hlocheck.difftest.generate.usage import COMMON_TYPES, RARE_OPS
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ir.values import flatten

NOT_EXPLAINED = [phase for phase in Phase if phase is not Phase.explain]


def smallest(strategy, condition):
    quick = settings(database=None, max_examples=500, phases=[Phase.generate, Phase.shrink])
    return find(strategy, condition, settings=quick, random=random.Random(0))


def work(module):
    return [op for op in module.entry.walk() if op.opcode not in ("parameter", "constant")]


def having(opcode, wanted=lambda op: True):
    return lambda e: any(op.opcode == opcode and wanted(op) for op in e.module.entry.walk())


class Mistaken(ReferenceBackend):
    def run(self, module, device_args):
        def swap(b, op):
            return b.op("add", *op.operands) if op.opcode == "subtract" else None

        return super().run(rewrite_module(module, swap), device_args)


@pytest.mark.parametrize(
    ("opcode", "ops"),
    [("gather", ["gather", "pad", "dot"]), ("exponential", ["softmax"]), ("compare", ["while"])],
)
def test_one_op_shrinks_out_of_a_module_a_motif_or_a_loop(opcode, ops):
    module, _ = smallest(difftest.modules(ops=ops, max_steps=2), having(opcode))
    (op,) = work(module)
    assert (op.opcode, op.shape.size) == (opcode, 1)


def test_shapes_types_and_attributes_shrink_as_far_as_the_failure_allows():
    is_strided = having("slice", lambda op: op.shape.size > 1 and op.attr("slice")[0][2] > 1)
    (op,) = work(smallest(difftest.modules(ops=["slice", "negate"]), is_strided).module)
    assert op.operands[0].shape.type.name == "f32"
    assert op.operands[0].shape.size <= 5
    assert op.attr("slice")[0][2] == 2


def test_values_shrink():
    def has_nan(example):
        return any(np.isnan(x).any() for x in flatten(example.args))

    _, args = smallest(difftest.modules(ops=["add"], types=["f32"]), has_nan)
    assert sorted(str(x) for arg in args for x in arg.ravel()) in (["nan"], ["1.0", "nan"])


def test_a_fault_of_one_op_ends_at_that_op():
    def fails(example):
        return difftest.check(example.module, *example.args, backend=Mistaken()).verdict == "fail"

    module, _ = smallest(difftest.modules(ops=["subtract", "transpose", "abs"]), fails)
    assert [(op.opcode, op.shape.size) for op in work(module)] == [("subtract", 1)]


class Wild(SeededChoices):
    """Gives the answers that a shrinker might, whatever their odds."""

    may_shrink = True

    def chance(self, probability):
        return super().chance(0.9 * probability + 0.04)

    def below(self, count, odds=None):
        is_wild = self.source.random() < 0.3
        return super().below(min(count, 12)) if is_wild else super().below(count, odds)


def test_any_answers_make_a_valid_module_that_ends():
    for n in range(200):
        made = draw_module(Wild(n), Scope(1 + 3 * (n % 4 == 0), max_elements=64, rare=0.5))
        ir.verify(made.module)
        ref.run_replicated(made.module, made.device_args, max_loop_trips=8)


def test_a_seed_gives_one_example_however_it_is_drawn():
    def make(choices):
        return repr(draw_module(choices, Scope(max_elements=64, rare=0.5)).example())

    for seed in range(15):
        offered = []
        engine.shrink(make, seed, offered.append, lambda: True)
        assert [make(SeededChoices(seed))] == offered


def test_an_example_prints_as_the_python_that_makes_it_again():
    for n in range(40):
        first = numbered_example(0, n, Scope(1 + n % 2, max_elements=32, rare=0.5))
        again = eval(repr(first))
        assert str(again.module) == str(first.module)
        for x, y in zip(flatten(again.args), flatten(first.args), strict=True):
            assert (x.dtype, x.shape, str(x.tolist())) == (y.dtype, y.shape, str(y.tolist()))
    large = Example("x = f32[5000] parameter(0)", [np.zeros(5000, np.float32)])
    with pytest.raises(ir.InputError, match="too large to print"):
        eval(repr(large))


def test_a_failure_is_printed_as_hlo_and_comes_back_from_the_database():
    seen = []

    @settings(
        database=InMemoryExampleDatabase(), derandomize=False, deadline=None, phases=NOT_EXPLAINED
    )
    @example(Example("x = f32[] parameter(0)\ny = f32[] abs(x)", ["f32[] -2"]))
    @given(difftest.modules(ops=["negate"], max_steps=1, max_elements=8))
    def never_negates(example):
        seen.append(example)
        event("instructions", len(work(example.module)))
        target(len(work(example.module)))
        assert not having("negate")(example)

    for _ in range(2):
        seen.clear()
        with pytest.raises(AssertionError) as caught:
            never_negates()
        assert "negate(%parameter.0)" in "".join(caught.value.__notes__)
        assert '"f32[] 1"' in "".join(caught.value.__notes__)
        assert seen[0].args == (-2,)
    assert repr(seen[1]) == repr(seen[-1])


def test_most_modules_keep_to_what_programs_use():
    def is_common(module):
        ops = list(module.entry.walk())
        types = {leaf.type.name for op in ops for leaf in op.shape.leaves() if leaf.is_array}
        return types <= set(COMMON_TYPES) and RARE_OPS.isdisjoint(op.opcode for op in ops)

    def count(**scope):
        scope = Scope(max_elements=16, **scope)
        return sum(is_common(numbered_example(0, n, scope).module) for n in range(100))

    assert count(rare=0) == 100
    assert count() >= 75
    assert count(rare=1) <= 25


def test_types_and_shapes_shrink():
    assert smallest(difftest.element_types(), lambda _: True).name == "f32"
    assert smallest(difftest.element_types(kinds=["unsigned"]), lambda t: t.bits < 32).name == "u8"
    found = smallest(difftest.shapes(types=["s8"], min_rank=1), lambda s: max(s.dims) > 32)
    assert str(found) == "s8[33]"


SCATTER = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[8] parameter(0)
  i = s32[6,1] parameter(1)
  u = f32[6] parameter(2)
  ROOT y = f32[8] scatter(x, i, u), update_window_dims={}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply=add
}"""


def test_arguments_keep_a_modules_promises_and_shrink():
    def has_infinity(args):
        assert len(set(args[1].ravel())) == 6
        return np.isinf(ref.run(ir.parse(SCATTER), *args)).any()

    x, _, updates = smallest(difftest.arguments(SCATTER), has_infinity)
    values = np.concatenate([x, updates])
    assert (np.isinf(values).sum(), np.nanmax(values[np.isfinite(values)]) < 10) == (1, True)


def test_mutants_are_valid_and_shrink():
    def has_negation(example):
        ref.run(example.module, *example.args)
        return having("negate")(example)

    module, _ = smallest(difftest.mutants(SCATTER, ops=["negate"]), has_negation)
    assert len(work(module)) <= 4


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: difftest.modules(ops=["ad"]), "did you mean"),
        (lambda: difftest.modules(rare=2), "from 0 to 1"),
        (lambda: difftest.modules(max_steps=0), "at least 1"),
        (lambda: difftest.element_types(kinds=["real"]), "no kind"),
        (lambda: difftest.shapes(min_rank=3, max_rank=2), "no rank"),
        (lambda: difftest.mutants("x = f32[] parameter(0)"), "no instruction"),
        (lambda: difftest.reduce(SCATTER, backend="ref"), "nothing to reduce"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(make, said):
    with pytest.raises(ir.InputError, match=said):
        make()


@pytest.mark.parametrize("args", [(), (np.arange(64, dtype=np.float32),)])
def test_reduce_gives_the_smallest_failing_example(args):
    text = "x = f32[64] parameter(0)\ny = abs(x)\nz = subtract(y, x)\nw = negate(z)"
    module, small = difftest.reduce(text, *args, backend=Mistaken())
    assert [op.opcode for op in work(module)] == ["subtract"]
    assert max(x.size for x in small) <= 2
    assert difftest.check(module, *small, backend=Mistaken()).verdict == "fail"
