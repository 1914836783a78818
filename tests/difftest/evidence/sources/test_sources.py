"""Each source of evidence, on a fault that only it can see and on the honest twin."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from support import hlo, normal

from hlocheck import difftest, ir, ref
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.bounds.profile import XLA, XLA_GPU
from hlocheck.difftest.evidence.policy import QUICK
from hlocheck.difftest.judging import judge
from hlocheck.ir.rewrite import rewrite_module

BF16, F32 = ml_dtypes.bfloat16, np.float32


@dataclass
class Editing(ReferenceBackend):
    """Replaces the value of one named instruction, in the modules that `where` picks."""

    victim: str = ""
    change: Any = None
    where: Any = lambda module: True

    def run(self, module, device_args):
        def edit(b, op):
            if op.name != self.victim:
                return None
            return b.op("custom-call", b.adopt(op), shape=op.shape, custom_call_target="edit")

        def changed(instruction, x):
            y = self.change(x)
            return y if isinstance(y, tuple) else np.asarray(y).astype(x.dtype)

        ref.register_custom_call("edit", changed)
        edited = rewrite_module(module, edit) if self.where(module) else module
        return super().run(edited, device_args)


def network(element, layers=6):
    lines = [f"h0 = {element}[64,32] parameter(0)", f"w = {element}[32,32] parameter(1)"]
    for n in range(layers):
        lines += [
            f"d{n} = dot(h{n}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            f"t{n} = tanh(d{n})\nh{n + 1 if n < layers - 1 else ''} = add(h{n}, t{n})",
        ]
    ending = "r = dot(h, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    module = hlo("\n".join([*lines, ending]))
    dtype = module.entry.parameters[0].shape.type.dtype
    return module, normal(64, 32).astype(dtype), (normal(32, 32, seed=1) / 6).astype(dtype)


def rotations():
    """Intervals grow fivefold with each product, while the true error hardly grows."""
    names = ["x", *(f"d{n}" for n in range(11)), "r"]
    lines = [f"{y} = dot({x}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}" for x, y in pairwise(names)]  # fmt: skip
    module = hlo("\n".join(["x = f32[64,32] parameter(0)\nw = f32[32,32] parameter(1)", *lines]))
    return module, normal(64, 32), np.linalg.qr(normal(32, 32, seed=1))[0]


def only(original):
    return lambda module: module is original


SCATTER = """x = f32[3] parameter(0)\ni = s32[3,1] parameter(1)\nu = f32[3] parameter(2)
    s = f32[3] scatter(x, i, u), update_window_dims={}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply={ a = f32[] parameter(0)\nROOT b = f32[] parameter(1) }"""


@pytest.mark.parametrize(("value", "verdict"), [(1, "pass"), (7, "pass"), (50.5, "fail")])
def test_a_scatter_gives_one_of_its_updates(value, verdict):
    backend = Editing(profile=XLA, victim="s", change=lambda x: [x[0], value, x[2]])
    args = F32([5, 6, 7]), np.int32([[1], [1], [1]]), F32([1, 7, 100])
    assert difftest.check(hlo(SCATTER), *args, backend=backend).verdict == verdict


@pytest.mark.parametrize(
    ("ties", "verdict"), [([3, 0], "pass"), ([2, 2], "fail"), ([0, 0], "fail")]
)
def test_a_sort_gives_a_permutation(ties, verdict):
    module = hlo("""x = f32[4] parameter(0)\ni = s32[4] iota(), iota_dimension=0
        s = sort(x, i), dimensions={0}, to_apply={ a = f32[] parameter(0)\nb = f32[] parameter(1)
        c = s32[] parameter(2)\nd = s32[] parameter(3)\nl = compare(a, b), direction=LT }""")
    backend = Editing(profile=XLA, victim="s", change=lambda x: (x[0], np.int32([*ties, 2, 1])))
    assert difftest.check(module, F32([0, 9, 8, 0]), backend=backend).verdict == verdict


def test_a_choice_may_differ_only_near_its_threshold():
    module = hlo("""x = f32[4,65536] parameter(0)\nz = f32[] constant(0)
        s = reduce(x, z), dimensions={1}, to_apply={add f32}
        c = compare(s, f32[4] broadcast(z)), direction=GT""")
    x = normal(4, 65536)
    x[0, 32768:] = -x[0, :32768]

    def verdict(row):
        flip = Editing(profile=XLA_GPU, victim="c", change=lambda c: c ^ (np.arange(4) == row))
        return difftest.check(module, x, backend=flip)

    assert verdict(0).verdict == "pass"
    assert (verdict(1).verdict, verdict(1).culprit) == ("fail", "c")


def test_a_floor_is_a_whole_number():
    module = hlo("x = f32[2] parameter(0)\ny = multiply(x, x)\nf = floor(y)")
    backend = Editing(profile=XLA, victim="f", change=lambda f: f + [0.5, 0])
    assert not difftest.check(module, np.sqrt(F32([2, 5.5])), backend=backend)


def test_a_convert_that_must_round_is_no_noise():
    module = hlo("""x = f32[8,4096] parameter(0)\nt = tanh(x)\nn = bf16[8,4096] convert(t)
        w = f32[8,4096] convert(n)\ns = reduce(w, f32[] constant(0)), dimensions={1}, to_apply={add f32}""")
    x = normal(8, 4096)
    skipped = {"victim": "w", "change": lambda _: np.tanh(x), "where": only(module)}
    assert not difftest.check(module, x, backend=Editing(**skipped))
    assert difftest.check(module, x, backend=Editing(profile=XLA, **skipped))


@pytest.mark.parametrize("is_quick", [False, True])
def test_a_fault_of_fusion_cannot_hide_in_the_noise(is_quick):
    module, *args = network("bf16")
    static = normal(64, 32, seed=2) * 0.02
    backend = Editing(profile=XLA, victim="r", change=lambda r: r + static, where=only(module))
    (output,) = judge(module, [args], backend, *[QUICK] * is_quick).verdict.outputs
    assert (output.verdict, output.reason) == ("inconclusive", "differs from copy")
    assert output.error < output.resolution
    backend.change = lambda _: ref.run(module, *args, f64=True)
    assert judge(module, [args], backend, *[QUICK] * is_quick).verdict


def test_a_sloppy_step_puts_the_whole_in_doubt():
    module, *args = network("bf16")
    backend = Editing(profile=XLA, victim="t5", change=lambda t: t * 1.012)
    verdict = difftest.check(module, *args, backend=backend)
    assert not verdict and "%t5" in verdict.message


def test_a_copy_that_is_fused_alike_proves_what_the_full_one_cannot():
    steps = "\n".join(f"m{n} = multiply(x{n}, k)\nx{n + 1} = sine(m{n})\nx{n + 1}d = dot(x{n + 1}, e), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}" for n in range(30))  # fmt: skip
    steps = steps.replace("multiply(x0,", "multiply(p,")
    for n in range(1, 30):
        steps = steps.replace(f"multiply(x{n},", f"multiply(x{n}d,")
    module = hlo("p = f32[8,8] parameter(0)\ne = f32[8,8] parameter(1)\nk = f32[8,8] broadcast(f32[] constant(6))\n" + steps)  # fmt: skip

    def is_fused(module):
        return all(x.name != "m0" for x in module.entry.root.operands)

    def verdict(factor):
        backend = Editing(profile=XLA, victim="x1", change=lambda x: x * factor, where=is_fused)
        return difftest.check(module, normal(8, 8), np.eye(8, dtype=F32), backend=backend)

    assert [(x.verdict, x.evidence) for x in verdict(1 + 2.0**-23).outputs] == [("pass", "steps")]
    assert verdict(1.001).verdict == "fail"


def test_a_structural_fault_is_plain_in_a_wider_type():
    module, *args = network("bf16")

    def is_fused(module):
        return module.entry.root.opcode == "dot"

    backend = Editing(profile=XLA, victim="r", change=lambda r: r * 1.02, where=is_fused)
    verdict = difftest.check(module, *args, backend=backend)
    assert verdict.verdict == "fail" and "widened to f32" in str(verdict)


def test_a_nan_that_flushing_can_make_is_no_failure():
    module = hlo("""x = f32[2] parameter(0)\nk = f32[2] parameter(1)\ny = multiply(x, k)
        r = divide(y, abs(y))""")
    backend = Editing(profile=XLA, victim="y", change=lambda y: y * [0, 1])
    (output,) = difftest.check(module, F32([1e-40, 1]), F32([1e30, 1]), backend=backend).outputs
    assert (output.verdict, output.reason) == ("inconclusive", "not finite")


def test_a_fault_of_fusion_in_a_loop_is_named_inside_it():
    state = "(s32[], f32[8])"
    module = hlo(f"""x = f32[8] parameter(0)\nw = while(tuple(s32[] constant(0), x)),
        condition={{ p = {state} parameter(0)\nc = compare(get-tuple-element(p), index=0, s32[] constant(3)), direction=LT }},
        body={{ p = {state} parameter(0)\ni = get-tuple-element(p), index=0\nv = get-tuple-element(p), index=1
        s = sine(v)\nt = tanh(s)\nu = add(t, v)\nr = tuple(add(i, s32[] constant(1)), u) }}""".replace(
        "c = compare(get-tuple-element(p), index=0,", "i = get-tuple-element(p), index=0\nc = compare(i,"))  # fmt: skip

    def is_fused(module):
        return all(x.name != "s" for x in module.entry.root.operands)

    backend = Editing(victim="t", change=np.negative, where=is_fused)
    verdict = difftest.check(module, normal(8), backend=backend)
    assert (verdict.culprit, verdict.partner) == ("t", "s") and "on trip 0 of %w" in str(verdict)


def test_two_modules_are_paired_by_structure_and_not_by_name():
    text = """x = f32[8,64] parameter(0)\nv = f32[64,64] parameter(1)\nw = f32[64,64] parameter(2)
        a = dot(x, FIRST), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        b = dot(x, SECOND), lhs_contracting_dims={1}, rhs_contracting_dims={0}\nr = subtract(ORDER)"""

    def module(*words):
        return ir.parse(text.replace("FIRST", words[0]).replace("SECOND", words[1]).replace("ORDER", words[2]))  # fmt: skip

    args, before = (normal(8, 64), normal(64, 64, seed=1), normal(64, 64, seed=2)), module("v", "w", "a, b")  # fmt: skip
    nudged = Editing(profile=XLA, victim="r", change=lambda r: r * F32(1 + 2.0**-23))
    assert difftest.check(module("w", "v", "b, a"), *args, against=before, backend=nudged)
    wrong = difftest.check(module("w", "v", "a, b"), *args, against=before, backend="ref")
    assert (wrong.verdict, wrong.culprit) == ("fail", "r")


def test_a_result_far_beyond_rounding_fails_though_no_bound_or_step_shows_it():
    module, *args = rotations()
    backend = Editing(victim="r", change=lambda r: r * 1.001, where=only(module))
    verdict = difftest.check(module, *args, backend=backend)
    assert (verdict.verdict, verdict.tier) == ("fail", "statistical")


def test_a_wrong_kernel_refutes_the_result_that_it_gave():
    module, *args = rotations()
    kernel = hlo("x = f32[2] parameter(0)\nf = f32[2] fusion(x), kind=kLoop, calls={ p = f32[2] parameter(0)\nn = negate(p) }")  # fmt: skip

    class Showing(Editing):
        def run_observed(self, module, device_args, observe):
            observe(kernel.entry.root, [F32([1, 2])], F32([1, 2]))
            return self.run(module, device_args)

    backend = Showing(victim="r", change=lambda r: r * 1.001, where=only(module))
    assert difftest.check(module, *args, backend=backend).tier == "per-kernel"


def test_the_sign_of_a_computed_zero_is_not_held_against_a_recording():
    module = hlo("""x = f32[3] parameter(0)\nm = maximum(x, f32[3] broadcast(f32[] constant(0)))
        r = divide(f32[3] broadcast(f32[] constant(1)), m)""")
    x = F32([-0.0, 1, 2])
    for first in np.inf, -np.inf:
        verdict = difftest.check(module, x, result=F32([first, 1, 0.5]), profile="xla-gpu")
        assert verdict.verdict != "fail", str(verdict)
    assert difftest.check(module, x, result=F32([np.inf, 1, 1]), profile="xla-gpu").failure


def test_a_cube_may_be_two_products():
    module = hlo("x = f16[64] parameter(0)\nr = power(x, f16[64] broadcast(f16[] constant(3)))")
    x = (normal(64) * 3).astype(np.float16)
    assert difftest.check(module, x, result=x * x * x, profile="xla-gpu")
    assert difftest.check(
        module, x, result=x * x * x * np.float16(1.004), profile="xla-gpu"
    ).failure


def test_a_loop_that_no_draw_can_enter_and_leave_is_unreached():
    module = hlo("""x = u32[] parameter(0)\nw = while(x),
        condition={ p = u32[] parameter(0)\nc = compare(u32[] constant(9), p), direction=LT },
        body={ p = u32[] parameter(0)\nr = maximum(p, u32[] constant(20)) }""")
    with ir.limits(max_loop_trips=100):
        verdict = difftest.check(module, backend="ref")
    assert verdict.verdict == "inconclusive" and "%w" in verdict.unreached[0]


def test_a_choice_is_not_proved_by_a_wide_bound():
    lines = ["x0 = f32[64] parameter(0)\nv0 = f32[64] parameter(1)"]
    lines += [f"{name} = f32[64] broadcast(f32[] constant({k}))" for name, k in [("c", 0.8), ("s", 0.6), ("z", 0)]]  # fmt: skip
    for n in range(64):
        lines.append(f"x{n + 1} = add(multiply(c, x{n}), multiply(s, v{n}))")
        lines.append(f"v{n + 1} = subtract(multiply(c, v{n}), multiply(s, x{n}))")
    module = hlo("\n".join([*lines, "r = compare(x64, z), direction=GT"]))
    backend = Editing(profile=XLA, victim="r", change=np.logical_not)
    verdict = difftest.check(module, normal(64), normal(64, seed=1), backend=backend)
    assert (verdict.verdict, verdict.tier, verdict.culprit) == ("fail", "statistical", "r")


def test_a_nan_that_rounding_can_make_is_no_failure():
    module = hlo("""x = f32[64] parameter(0)\ns = sine(x)\nc = cosine(x)\nk = f32[64] parameter(1)
        r = sqrt(subtract(k, add(multiply(s, s), multiply(c, c))))""")
    x, k = normal(64), np.full(64, 9, F32)
    k[0] = 1 + 2.0**-23
    backend = Editing(profile=XLA, victim="c", change=lambda c: c * F32(1 + 2.0**-21))
    (output,) = difftest.check(module, x, k, backend=backend).outputs
    assert (output.verdict, output.reason) == ("inconclusive", "not finite")
