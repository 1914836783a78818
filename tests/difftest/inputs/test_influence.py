"""A computed value must reach the result on some draw, or the verdict must say that it did not."""

import numpy as np
import pytest
from support import hlo

from hlocheck import difftest
from hlocheck.difftest.inputs.decisions import Decisions
from hlocheck.difftest.inputs.influence import influence_of

START = """x = f32[8] parameter(0)\nn = s32[] parameter(1)\nrare = sine(x)
    zero = s32[] constant(0)\nzeros = f32[8] broadcast(f32[] constant(0))
    on = f32[8] broadcast(f32[] convert(n))\n"""
BOTH = "both = f32[16] concatenate(x, rare), dimensions={0}\n"
X = np.linspace(1, 2, 8, dtype="f4")

# Each module hides the sine when n is 0, and shows it when n is 8.
# fmt: off
HIDING = {
    "a NaN": "r = multiply(rare, sqrt(subtract(on, x)))",
    "a zero factor": "r = add(x, multiply(rare, on))",
    "an index": BOTH + "r = dynamic-slice(both, n), dynamic_slice_sizes={4}",
    "a gather": BOTH + "r = f32[4] gather(both, s32[1] reshape(n)), offset_dims={0}, collapsed_slice_dims={}, start_index_map={0}, index_vector_dim=0, slice_sizes={4}",
    "an update and a slice": "u = dynamic-update-slice(f32[16] broadcast(f32[] constant(1)), rare, n)\nr = slice(u), slice={[8:16]}",
    "padding and an index": "p = pad(rare, f32[] constant(1)), padding=8_0\nr = dynamic-slice(p, n), dynamic_slice_sizes={4}",
    "a maximum": "b = f32[16] concatenate(x, add(rare, on)), dimensions={0}\nr = reduce(b, f32[] constant(-inf)), dimensions={0}, to_apply={maximum f32}",
    "a dot": "r = f32[] dot(rare, on), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
    "absorption": "r = add(rare, exponential(multiply(x, subtract(f32[8] broadcast(f32[] constant(24)), add(on, add(on, on))))))",
}
# fmt: on


def influence(rest, n):
    found = influence_of(Decisions(hlo(START + rest)), [(X, np.array(n, np.int32))], set())
    return [{site[-1].name for site in sites} for sites in (found.shown, found.wanted)]


@pytest.mark.parametrize("name", HIDING)
def test_a_dropped_value_is_wanted_until_it_shows(name):
    shown, wanted = influence(HIDING[name], 0)
    assert "rare" in wanted - shown
    assert "rare" in influence(HIDING[name], 8)[0]


@pytest.mark.parametrize(
    "rest",
    [
        BOTH + "r = slice(both), slice={[0:8]}",
        "r = add(x, multiply(rare, zeros))",
        "r = get-tuple-element(tuple(x, rare)), index=0",
    ],
)
def test_a_dead_value_is_not_wanted(rest):
    shown, wanted = influence(rest, 0)
    assert "rare" not in shown | wanted


def test_the_last_term_of_a_series_is_not_wanted():
    rest = "r = add(x, multiply(rare, f32[8] broadcast(f32[] constant(1e-9))))"
    assert not influence(rest, 0)[1]


def test_the_wrapping_of_a_negative_index_is_not_wanted():
    rest = """c = compare(n, zero), direction=LT\ni = select(c, add(n, s32[] constant(8)), n)
        r = dynamic-slice(rare, i), dynamic_slice_sizes={2}"""
    assert not influence(rest, 0)[1]


@pytest.mark.parametrize("hidden", ["sine(x)", "add(x, x)"])
def test_a_test_of_a_sign_does_not_excuse_real_code(hidden):
    text = f"""x = f32[8] parameter(0)\nn = s32[] parameter(1)\nrare = {hidden}
        gap = abs(subtract(and(multiply(n, n), s32[] constant(3)), s32[] constant(3)))
        c = compare(subtract(gap, s32[] constant(1)), s32[] constant(0)), direction=LT
        r = select(pred[8] broadcast(c), rare, x)"""
    verdict = difftest.check(hlo(text), backend="ref")
    assert (verdict.verdict, verdict.outputs[0].reason) == ("inconclusive", "unexercised")
    (named,) = verdict.unreached
    assert "%rare" in named and "never affected" in named
