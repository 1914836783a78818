"""Made-up inputs must reach the code of a module, or the verdict must say that they did not."""

from dataclasses import dataclass

import numpy as np
import pytest
from judge_fuzzer.machines import Machine
from support import bundled, hlo

from hlocheck import difftest, ir
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.bounds.profile import XLA
from hlocheck.difftest.generate.recipe import Scope, numbered_example
from hlocheck.difftest.inputs.arguments import make_inputs
from hlocheck.difftest.inputs.ranges import range_of, range_of_array
from hlocheck.difftest.inputs.recurrence import Recurrence
from hlocheck.difftest.inputs.search import DrawSearch
from hlocheck.difftest.judging.draws import telling_inputs
from hlocheck.ir.values import flatten
from hlocheck.ref.interpreter import Interpreter
from hlocheck.ref.numerics import native
from hlocheck.ref.running import on_devices

X = "x = f32[8] parameter(0)\n"
N = X + "n = s32[] parameter(1)\n"
BRANCHES = """true_computation={ p = f32[8] parameter(0)\nrare = sine(p) },
    false_computation={ p = f32[8] parameter(0)\nusual = tanh(p) }"""
SCRAMBLED = "h = xor(multiply(n, multiply(n, n)), shift-right-logical(multiply(n, s32[] constant(747796405)), s32[] constant(7)))\n"
NEVER = N + SCRAMBLED + "c = compare(h, s32[] constant(123456789)), direction=EQ\n"


def splat(value, shape="f32[8]"):
    return f"{shape} broadcast({shape.partition('[')[0]}[] constant({value}))"


@dataclass
class Miscompiling(ReferenceBackend):
    """It runs `wrong` in place of `module`, and any copy as it is."""

    module: object = None
    wrong: object = None

    def run(self, module, device_args):
        return super().run(self.wrong if module is self.module else module, device_args)


def verdict_with(text, old, new, **options):
    assert old in text
    module = hlo(text)
    backend = Miscompiling(module=module, wrong=hlo(text.replace(old, new)))
    return difftest.check(module, backend=backend, **options)


def branch_on(condition):
    return f"{N}{condition}\nr = conditional(c, x, x), {BRANCHES}"


def loop(body):
    state = "p = (s32[], s32[], f32[8]) parameter(0)\ni = get-tuple-element(p), index=0\nn = get-tuple-element(p), index=1\n"
    return f"""{N}w = while(tuple(s32[] constant(0), n, x)), condition={{ {state}c = compare(i, n), direction=LT }},
        body={{ {state}x = get-tuple-element(p), index=2\n{body}\nr = tuple(add(i, s32[] constant(1)), n, y) }}
        r = get-tuple-element(w), index=2"""


# fmt: off
HIDDEN = {
    "a branch on a constant": (branch_on("c = compare(n, s32[] constant(50256)), direction=EQ"), "sine", "cosine"),
    "a branch on a computed integer": (branch_on("c = compare(add(multiply(n, s32[] constant(7)), s32[] constant(3)), s32[] constant(8641)), direction=EQ"), "sine", "cosine"),
    "a branch on a narrow window": (branch_on("a = compare(n, s32[] constant(4000)), direction=GT\nb = compare(n, s32[] constant(4010)), direction=LT\nc = and(a, b)"), "sine", "cosine"),
    "a branch on a large sum": (branch_on("s = reduce(x, f32[] constant(0)), dimensions={0}, to_apply={add f32}\nc = compare(s, f32[] constant(1e7)), direction=GT"), "sine", "cosine"),
    "a branch on every element": (branch_on(f"a = compare(x, {splat(3)}), direction=GT\nc = reduce(a, pred[] constant(true)), dimensions={{0}}, to_apply={{and pred}}"), "sine", "cosine"),
    "a late trip": (loop(f"c = compare(i, s32[] constant(99)), direction=EQ\ny = conditional(c, x, x), {BRANCHES.replace('tanh', 'negate')}"), "sine", "cosine"),
    "a cap": (X + f"r = minimum(x, {splat(50000)})", "50000", "60000"),
    "a floor": (X + f"r = divide(x, maximum(abs(x), {splat('1e-12')}))", "1e-12", "1e-15"),
    "a tie": (X + f"c = compare(x, {splat(0.375)}), direction=GT\nr = select(c, x, negate(x))", "GT", "GE"),
    "a NaN": (X + f"c = compare(x, x), direction=NE\nr = select(c, {splat(7)}, x)", "constant(7)", "constant(8)"),
    "the least integer": ("n = s32[8] parameter(0)\nr = f32[8] convert(abs(n))", "f32[8] convert(abs(n))", "abs(f32[8] convert(n))"),
}
# fmt: on


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_that_ordinary_inputs_do_not_reach_fails(name):
    text, old, new = HIDDEN[name]
    assert verdict_with(text, old, new).verdict == "fail"
    right = difftest.check(hlo(text), backend="ref")
    assert right and not right.unreached, str(right)


def test_a_fault_of_long_odd_loops_fails():
    text = loop(f"y = add(x, {splat(1)})")
    wrong = loop(
        "k = compare(i, s32[] constant(16)), direction=NE\ny = add(x, f32[8] convert(pred[8] broadcast(k)))"
    )
    assert verdict_with(text, text, wrong).verdict == "fail"


@pytest.mark.parametrize(
    ("rest", "lack"),
    [
        (f"r = conditional(c, x, x), {BRANCHES}", "never ran branch 0"),
        ("r = select(pred[8] broadcast(c), sine(x), x)", "never took its true side"),
        ("r = add(x, f32[8] convert(pred[8] broadcast(c)))", "was never true"),
    ],
)
def test_code_that_no_draw_reaches_is_named(rest, lack):
    verdict = difftest.check(hlo(NEVER + rest), backend="ref")
    assert (verdict.verdict, verdict.outputs[0].reason) == ("inconclusive", "unexercised")
    (named,) = verdict.unreached
    assert lack in named and named in verdict.message
    assert lack in telling_inputs(hlo(NEVER + rest), 0, None)[1]


def test_only_the_results_behind_unreached_code_lose_their_evidence():
    text = NEVER + "r = tuple(select(pred[8] broadcast(c), sine(x), x), negate(x))"
    assert [x.verdict for x in difftest.check(hlo(text), backend="ref").outputs] == [
        "inconclusive",
        "pass",
    ]


def test_each_call_of_a_computation_is_covered_by_itself():
    pick = "to_apply={ c = pred[] parameter(0)\nx = f32[8] parameter(1)\nr = select(pred[8] broadcast(c), sine(x), x) }"
    callee = hlo(f"{X}c = pred[] parameter(1)\nr = call(c, x), {pick}").entry.root.called[0]
    b = ir.Builder()
    never = hlo(NEVER + "r = copy(c)").entry
    x, n, flag = b.parameter("f32[8]"), b.parameter("s32[]"), b.parameter("pred[]")
    first = b.op("call", flag, x, to_apply=callee)
    module = b.module(b.op("call", b.inline(never, [x, n]), first, to_apply=callee))
    assert len(difftest.check(module, backend="ref").unreached) == 1


def test_a_constant_integer_result_is_no_evidence():
    verdict = difftest.check(hlo(NEVER + "r = s32[] convert(c)"), backend="ref")
    assert verdict.outputs[0].reason == "unexercised" and "no evidence" in verdict.message


@pytest.mark.parametrize(
    "rest",
    [
        f"c = compare(i, {splat(99, 's32[8]')}), direction=GT\nr = select(c, sine(x), x)",
        f"r = maximum(exponential(x), {splat(-1)})",
        f"r = clamp({splat(-2)}, tanh(x), {splat(2)})",
        f"r = maximum(x, {splat('-inf')})",
        f"r = maximum(subtract(abs(x), x), {splat(0)})",
        f"t = tanh(minimum(x, {splat(1)}))\nr = select(is-finite(t), t, x)",
    ],
)
def test_code_that_no_input_can_reach_does_not_cost_the_pass(rest):
    verdict = difftest.check(hlo(f"{X}i = s32[8] iota(), iota_dimension=0\n{rest}"), backend="ref")
    assert verdict, str(verdict)


@pytest.mark.parametrize(
    "name", ["searchsorted_unique", "cond_switch", "embedding_grad", "complex_math"]
)
def test_real_programs_pass_with_their_guards(name):
    assert difftest.check(bundled(f"models/{name}").module, backend="ref")


def test_against_also_covers_the_code_that_only_the_changed_module_has():
    changed = hlo(
        N
        + "c = compare(n, s32[] constant(31337)), direction=EQ\nr = select(pred[8] broadcast(c), x, sine(x))"
    )
    assert difftest.check(changed, against=hlo(N + "r = sine(x)"), backend="ref").verdict == "fail"


def test_a_tolerance_gets_the_draws_that_coverage_needs():
    assert verdict_with(*HIDDEN["a branch on a constant"], rtol=1e-3).verdict == "fail"


def test_a_later_draw_that_is_off_but_allowed_prevents_a_pass():
    text = "a = f32[8,4096] parameter(0)\nb = f32[4096,8] parameter(1)\nd = f32[8,8] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}"

    class SloppyWhenLarge(ReferenceBackend):
        def run(self, module, device_args):
            ((a, b),) = device_args
            is_large = 10 < np.abs(a).max() < 1e4
            return super().run(module, [(np.float32(np.float16(a)) if is_large else a, b)])

    verdict = difftest.check(hlo(text), backend=SloppyWhenLarge())
    assert not verdict and "ordinary ones do not show it" in verdict.message


def test_an_element_that_differs_on_three_draws_is_no_flip_of_rounding():
    right = np.zeros(100, np.int32)

    def seen(places):
        recurrence = Recurrence()
        return [recurrence.is_seen_in([right + (np.arange(100) == n)], [right]) for n in places]

    assert seen([7, 7, 7]) == [False, False, True] and not any(seen([7, 8, 9, 7]))


def test_an_honest_nan_on_huge_inputs_is_no_false_alarm():
    text = f"""{X}y = f32[8] parameter(1)\np = multiply(x, y)
        top = reduce(p, f32[] constant(-inf)), dimensions={{0}}, to_apply={{maximum f32}}
        r = log-plus-one(subtract(f32[8] broadcast(top), p))"""
    for seed in range(3):
        verdict = difftest.check(hlo(text), backend=Machine(XLA, ("fma",)), seed=seed)
        assert verdict.verdict != "fail", str(verdict)


def test_scalars_differ_between_devices_unless_they_steer_a_collective():
    text = (
        N
        + """p = pred[] parameter(2)\ns = dynamic-slice(x, n), dynamic_slice_sizes={2}
        r = conditional(p, s, s), true_computation={ s = f32[2] parameter(0)
        t = all-reduce(s), replica_groups={}, to_apply={add f32} }, false_computation={ s = f32[2] parameter(0) }"""
    )
    draws, complaint = telling_inputs(hlo(text, "replica_count=4"), 0, None)
    assert not complaint
    assert any(len({int(n) for _, n, _ in draw}) > 1 for draw in draws)
    assert all(len({bool(p) for *_, p in draw}) == 1 for draw in draws)


def test_every_draw_keeps_the_promises_of_a_scatter():
    text = """x = f32[50] parameter(0)\ni = s32[6] parameter(1)\nu = f32[6] parameter(2)
        r = scatter(x, i, u), update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0},
        index_vector_dim=1, unique_indices=true, indices_are_sorted=true, to_apply={add f32}"""
    draws, _ = telling_inputs(hlo(text), 0, None)
    assert len(draws) > 5 and all((np.diff(i) > 0).all() for ((_, i, _),) in draws)


@pytest.mark.parametrize("target", ["cusparse_gtsv2_ffi", "hipsparse_gtsv2_ffi"])
def test_a_tridiagonal_system_is_well_conditioned(target):
    names = "".join(f"{x} = f32[40] parameter({n})\n" for n, x in enumerate("ldu"))
    module = hlo(
        f'{names}b = f32[40,2] parameter(3)\nr = f32[40,2] custom-call(l, d, u, b), custom_call_target="{target}"'
    )
    ((below, diagonal, above, _),) = make_inputs(module)
    assert np.linalg.cond(np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1)) < 10


def test_a_hybrid_solver_gets_a_well_conditioned_matrix():
    text = 'a = f32[9,9] parameter(0)\np = s32[9] parameter(1)\nr = (f32[9,9], s32[9], f32[9]) custom-call(a, p), custom_call_target="cuhybrid_geqp3"'
    assert np.linalg.cond(make_inputs(hlo(text))[0][0]) < 4


def test_a_seed_gives_the_same_draws():
    def draws():
        search = DrawSearch(hlo(HIDDEN["a branch on a narrow window"][0]), 5, None)
        search.ledger.credit(search.first())
        return [x.tobytes() for draw in search.others(1) for x in draw.device_args[0]]

    assert draws() == draws()


class _RangeChecker(Interpreter):
    def apply(self, op, operands):
        result = super().apply(op, operands)
        if all(x.shape.is_array for x in op.operands) and not any(
            np.isnan(native(x)).any() for x in operands
        ):
            ranges = [
                range_of_array(x, given.shape.type)
                for x, given in zip(operands, op.operands, strict=True)
            ]
            for n, x in enumerate(flatten(result)):
                if x is not None and x.dtype.kind != "c":
                    low, high = range_of(op, n, ranges)
                    values = native(x).ravel().tolist()
                    assert not any(v < low or v > high for v in values), (op, ranges, low, high, x)
        return result


def test_the_ranges_hold_what_generated_modules_compute():
    for number in range(200):
        module, args = numbered_example(0, number, Scope(max_elements=64))
        on_devices(module, [args], _RangeChecker)
