import itertools
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import bundled, hlo, judged, normal

from hlocheck import difftest, ir, ref
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.bounds import Profile, result_bounds
from hlocheck.difftest.bounds.interval import Interval, of
from hlocheck.difftest.bounds.real import real_op
from hlocheck.difftest.evidence.compare import compare
from hlocheck.difftest.generate.draft import GENERATORS
from hlocheck.difftest.generate.recipe import Scope, numbered_example
from hlocheck.difftest.inputs.arguments import make_inputs
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ref.ops.elementwise import TRANSCENDENTAL, arithmetic

SUM = "x = f32[{}] parameter(0)\nr = reduce(x, f32[] constant(0)), dimensions={{0}}, to_apply={{add f32}}"


def test_generated_modules_are_valid_and_the_reference_lies_in_its_bounds():
    def check(example):
        return difftest.check(ir.parse(str(example.module)), *example.args, backend="ref")

    assert judged(difftest.modules(), check, 200) >= 0.97


@pytest.mark.parametrize(("devices", "count"), [(1, 40), (4, 20)])
def test_the_compiler_on_generated_modules(device, devices, count):
    def check(example):
        device_args = example.args if devices > 1 else [example.args]
        return difftest.check_replicated(
            example.module, device_args, device=device, verify_passes=True
        )

    assert judged(difftest.modules(devices=devices), check, count) >= 0.9


def test_the_generator_reaches_every_opcode_that_it_lists():
    unseen = set(GENERATORS)
    for n in range(10_000):
        if not unseen:
            break
        unseen -= {op.opcode for op in numbered_example(0, n, Scope(1 + n % 2)).module.entry.walk()}
    assert not unseen


@given(st.lists(st.floats(-(2.0**60), 2.0**60, width=32), min_size=1, max_size=30), st.randoms())
def test_a_sum_in_any_order_and_the_exact_sum_are_admitted(terms, source):
    x = np.float32(terms)
    (bound,) = result_bounds(hlo(SUM.format(x.size)), [[x]], Profile())
    source.shuffle(terms)
    for total in (
        reduce(np.add, np.float32(terms), np.float32(0)),
        np.float32(sum(map(Fraction, terms))),
    ):
        assert compare("sum", bound, np.asarray(total)) is None


@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_a_narrow_sum_that_rounds_every_step_is_admitted_in_every_order(name):
    dtype = ir.element_type(name).dtype
    x = (normal(2000, 5) * np.exp2(normal(2000, 5, seed=1))).astype(dtype)
    text = f"x = {name}[2000,5] parameter(0)\nr = reduce(x, {name}[] constant(0)), dimensions={{1}}, to_apply={{add {name}}}"
    (bound,) = result_bounds(hlo(text), [[x]], Profile(sums_narrow_floats_in_f32=False))
    for a, b, c, d, e in itertools.permutations(x.T):
        assert compare("sum", bound, a + b + c + d + e) is None
        assert compare("sum", bound, (a + b) + (c + d) + e) is None


_BINARY = "add subtract multiply divide maximum minimum power atan2 remainder".split()


@pytest.mark.parametrize(
    "opcode",
    [*_BINARY, *(o for o in TRANSCENDENTAL if o not in _BINARY), "abs", "sqrt", "sign", "floor"],
)
def test_interval_ops_hold_every_point_inside_their_operands(opcode):
    generator, element = np.random.default_rng(0), ir.element_type("f32")
    edges = np.float32(
        [-np.inf, -1e30, -3, -1, -0.5, -1e-40, -0.0, 0, 1e-40, 0.5, 1, 1.5, 2, 3, 90, 1e30, np.inf]
    )
    operands, points = [], []
    for _ in range(1 + (opcode in _BINARY)):
        low, inside, high = edges[
            np.sort(
                generator.integers(0, edges.size, 20000) + generator.integers(-2, 3, (3, 20000)), 0
            ).clip(0, edges.size - 1)
        ]
        operands.append(Interval(element, of(low).low, of(high).high, np.zeros(low.shape, bool)))
        points.append(inside)
    with np.errstate(all="ignore"):
        assert (
            compare(
                opcode, real_op(Profile(), opcode, *operands), arithmetic(opcode, element, *points)
            )
            is None
        )


@dataclass
class Faulty(ReferenceBackend):
    """The reference, but that one instruction's result is a fifth too large."""

    victim: str = ""

    def run(self, module, device_args):
        def damage(b, op):
            return (
                b.op("multiply", b.adopt(op), b.full(1.2, op.shape))
                if op.name == self.victim
                else None
            )

        return super().run(rewrite_module(module, damage), device_args)


@pytest.mark.parametrize("victim", ["dot_general.2", "sub.7", "reduce_sum.7", "div.7"])
def test_a_wrong_result_is_blamed_on_its_instruction(victim):
    case = bundled("models/causal_attention")
    verdict = difftest.check(case.module, *case.device_args[0], backend=Faulty(victim=victim))
    assert (verdict.verdict, verdict.culprit) == ("fail", victim)


def test_one_wrong_bit_fails_where_the_result_is_determined():
    module, x = hlo("x = f32[9] parameter(0)\nr = multiply(x, x)"), normal(9)
    (bound,) = result_bounds(module, [[x]], Profile())
    wrong = x * x
    wrong[7:] = np.nextafter(wrong[7:], 9)
    assert str(compare("r", bound, wrong)).startswith(
        "r: 2 of 9 elements are wrong, all at the last 2 of dimension 0"
    )
    assert compare("r", np.float32([-0.0]), np.float32([0.0]))


def test_a_deep_module_is_settled_step_by_step(device):
    b = ir.Builder()
    x = weights = b.parameter("f32[24,24]")
    for _ in range(30):
        x = b.op(
            "sine", b.op("dot", x, weights, lhs_contracting_dims=[1], rhs_contracting_dims=[0])
        )
    verdict = difftest.check(b.module(), normal(24, 24), device=device)
    assert (verdict.verdict, verdict.tier) == ("pass", "stepwise")


def test_made_up_inputs_keep_a_scatters_promise_and_a_functions_domain():
    text = """x = f32[50] parameter(0)\ni = s32[40] parameter(1)\nu = f32[40] parameter(2)
        r = scatter(acosh(x), i, u), update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply={add f32}"""
    (args,) = make_inputs(hlo(text), style="large")
    assert len(set(args[1].tolist())) == 40
    assert np.isfinite(ref.run(hlo(text), *args)).all()
