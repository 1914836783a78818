"""A pass needs evidence for each array, and a wide bound is none."""

import tracemalloc
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from support import bundled, hlo, normal

from hlocheck import difftest, ir, ref
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.bounds import pieces, result_bounds
from hlocheck.difftest.bounds.profile import XLA
from hlocheck.difftest.evidence import expectation, stepwise
from hlocheck.difftest.process.progress import listening
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ir.values import flatten

PROFILES = pytest.mark.parametrize("profile", [difftest.Profile(), XLA], ids=["plain", "xla"])
BF16 = ml_dtypes.bfloat16


@dataclass
class Spoilt(ReferenceBackend):
    """Changes one array of one module's result, as a fault of fusion would, or every argument."""

    module: Any = None
    result: Any = None
    number: int = 0
    argument: Any = None

    def run(self, module, device_args):
        args = list(map(self.argument or np.asarray, device_args[0]))
        leaves = flatten(ref.run(module, *args))
        if self.result and module is self.module:
            x = leaves[self.number]
            leaves[self.number] = np.asarray(self.result(x.astype(np.float64))).astype(x.dtype)
        return [module.entry.root.shape.nest(leaves)]


@dataclass
class Rewriting(ReferenceBackend):
    rewrite: Any = None

    def run(self, module, device_args):
        return super().run(rewrite_module(module, self.rewrite), device_args)


def matmul(element, depth, rest=""):
    return hlo(
        f"a = {element}[8,{depth}] parameter(0)\nb = {element}[{depth},8] parameter(1)\n"
        f"d = dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}\n{rest}"
    )


def without_tail(x):
    return np.where(np.arange(x.shape[-1]) < max(x.shape[-1] - 8, 256), x, x.dtype.type(0))


LOSS = """x = bf16[32,1024] parameter(0)\ny = multiply(x, x)
    s = reduce(y, bf16[] constant(0)), dimensions={1}, to_apply={add bf16}\nr = tuple(y, s)"""
RELU = "r = maximum(d, f16[8,8] broadcast(f16[] constant(0)))"


@PROFILES
@pytest.mark.parametrize(
    ("module", "number", "scale"),
    [(matmul("f16", 1024, RELU), 0, 1.02), (hlo(LOSS), 1, 1.06), (matmul("f32", 16384), 0, 1.0001)],
)
def test_no_array_passes_when_spoilt_however_small_it_is_beside_the_rest(
    profile, module, number, scale
):
    assert difftest.check(module, backend=Spoilt(profile=profile))
    for factor in (0, -1, scale):
        backend = Spoilt(
            profile=profile, module=module, result=lambda x, f=factor: x * f, number=number
        )
        verdict = difftest.check(module, backend=backend)
        assert not verdict and verdict.outputs[number].verdict != "pass", str(verdict)
        assert [x.verdict for x in verdict.outputs[:number]] == ["pass"] * number


@PROFILES
def test_a_worst_case_bound_is_no_evidence(profile):
    backend = Spoilt(profile=profile, argument=lambda x: x.astype(BF16).astype(x.dtype))
    verdict = difftest.check(
        matmul("f32", 4096), normal(8, 4096), normal(4096, 8, seed=1), backend=backend
    )
    (output,) = verdict.outputs
    assert (verdict.verdict, output.reason) == ("inconclusive", "beyond rounding")
    assert output.error > 100 * output.resolution and "%d = " in verdict.message


@PROFILES
@pytest.mark.parametrize("module", [matmul("f32", 16384), hlo(LOSS)], ids=["dot", "narrow sum"])
def test_whole_numbers_show_a_dropped_tail(profile, module):
    assert difftest.check(module, backend=Spoilt(profile=profile, argument=without_tail)).failure


def test_made_up_indices_reach_past_the_ends():
    text = "x = s32[40] parameter(0)\ni = s32[9] parameter(1)\nr = gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}"
    wrapping = Spoilt(argument=lambda x: x % 40)
    assert difftest.check(hlo(text), backend=wrapping).verdict == "fail"


@pytest.mark.parametrize("name", ["transformer_block_bf16", "softmax_f16", "mlp_grad", "cg_solver"])
def test_an_error_as_large_as_the_resolution_does_not_pass(name):
    case = bundled(f"models/{name}")
    module, (args,) = case.module, case.device_args
    outputs = difftest.check(module, *args, backend=Spoilt(profile=XLA)).outputs
    number = max(range(len(outputs)), key=lambda n: outputs[n].resolution)
    resolution, element = outputs[number].resolution, module.entry.root.shape.leaves()[number].type
    assert 0 < resolution < 30 * float(element.finfo.eps)
    backend = Spoilt(
        profile=XLA, module=module, result=lambda x: x * (1 + 1.2 * resolution), number=number
    )
    output = difftest.check(module, *args, backend=backend).outputs[number]
    assert output.verdict != "pass" and output.error == pytest.approx(1.2 * resolution, rel=0.3)


def test_a_mask_lends_no_room_to_the_values_beside_it():
    case = bundled("models/mlp_forward")
    b = ir.Builder()
    result = b.inline(
        case.module.entry, [b.parameter(p.shape) for p in case.module.entry.parameters]
    )
    module = b.module(b.op("add", result, b.parameter(result.shape)))
    mask = np.where(normal(*result.shape.dims) > -0.5, np.float32(-1e9), np.float32(0))
    backend = Spoilt(module=module, result=lambda x: np.where(mask, x, x * 1.0001))
    assert not difftest.check(module, *case.device_args[0], mask, backend=backend)


def chaos(steps=60):
    b = ir.Builder()
    x = b.parameter("f32[64]")
    for _ in range(steps):
        x = b.op("sine", b.op("multiply", x, b.full(6.0, x.shape)))
    return b.module()


def test_near_is_no_evidence_where_rounding_could_take_it_anywhere():
    module = chaos()
    backend = Spoilt(module=module, result=lambda x: x * 0.9999)
    verdict = difftest.check(module, normal(64), backend=backend)
    assert [(x.verdict, x.reason) for x in verdict.outputs] == [("inconclusive", "ill-conditioned")]
    assert verdict.message.startswith("result: rounding alone") and "Try" in verdict.message


def test_residue_is_measured_against_its_terms():
    module = hlo(
        """x = f32[256,16] parameter(0)\nz = f32[] constant(0)
        s = reduce(x, z), dimensions={0}, to_apply={add f32}
        m = multiply(s, f32[16] broadcast(f32[] constant(0.00390625)))
        w = f32[256,16] broadcast(m), dimensions={1}\nc = subtract(x, w)
        r = reduce(c, z), dimensions={0}, to_apply={add f32}"""
    )
    other = difftest.check(
        module, normal(256, 16), backend=Spoilt(module=module, result=np.negative)
    )
    assert other and "residue" in other.message and other.outputs[0].error < 1e-6
    off = Spoilt(module=module, result=lambda x: x + 1e-3)
    assert not difftest.check(module, normal(256, 16), backend=off)


def test_made_up_inputs_that_exercise_nothing_are_no_evidence():
    module = hlo("x = f32[8] parameter(0)\nr = tuple(subtract(x, x), abs(x), f32[] constant(0))")
    verdict = difftest.check(module, backend="ref")
    assert [x.reason for x in verdict.outputs] == ["unexercised", None, None] and not verdict
    given = difftest.check(module, normal(8), backend="ref")
    assert given and "result 0: all zero" in given.message


def test_a_nan_from_finite_inputs_is_mentioned_with_its_origin():
    module = hlo("x = f32[8] parameter(0)\nl = log(x)\ne = tanh(l)\nr = add(e, x)")
    verdict = difftest.check(module, normal(8), backend="ref")
    assert (
        verdict and "NaNs from finite values" in verdict.message and "at %l = " in verdict.message
    )
    assert "NaN" not in str(difftest.check(module, np.float32([np.nan] + [1] * 7), backend="ref"))


def test_a_nan_far_from_any_overflow_fails_though_the_bounds_allow_it():
    module = hlo(
        """x = f32[4] parameter(0)\nk = f32[4] broadcast(f32[] constant(0.27))\ns = multiply(x, k)
        d = subtract(s, s)\ne = exponential(d)\nr = divide(e, e)"""
    )

    def fused(b, op):
        if op.name != "d":
            return None
        x, k = op.operands[0].operands
        return b.op("fma", x, k, b.op("negate", op.operands[1]))

    x = np.float32([1.1e12, 2.3e12, 3.7e12, 4.9e12])
    verdict = difftest.check(module, x, backend=Rewriting(profile=XLA, rewrite=fused))
    assert (verdict.verdict, verdict.tier, verdict.culprit) == ("fail", "finiteness", "e")


def test_the_allowances_that_a_result_needed_are_named():
    module = hlo("x = f32[99] parameter(0)\nr = divide(x, f32[99] broadcast(f32[] constant(41)))")

    def by_reciprocal(b, op):
        if op.opcode != "divide":
            return None
        return b.op("multiply", op.operands[0], b.full(1 / np.float32(41), op.shape))

    verdict = difftest.check(
        module, normal(99), backend=Rewriting(profile=XLA, rewrite=by_reciprocal)
    )
    assert (
        verdict and "reciprocal" in verdict.allowances and "flush to zero" not in verdict.allowances
    )
    assert difftest.check(module, normal(99), backend=Spoilt(profile=XLA)).allowances == ()


def test_a_limit_is_no_hang_but_a_loop_that_runs_away_is():
    text = """x = s32[] parameter(0)
        r = while(x), condition={ a = s32[] parameter(0)\nc = compare(a, s32[] constant(9)), direction=NE },
        body={ a = s32[] parameter(0)\nstep = add(a, s32[] constant(1)) }"""

    def backwards(b, op):
        return b.op("subtract", *op.operands) if op.name == "step" else None

    with ir.limits(max_loop_trips=200):
        assert difftest.check(hlo(text), 0, backend=Rewriting(rewrite=backwards)).failure == "hang"

    class Slow(ReferenceBackend):
        def run(self, module, device_args):
            with ir.limits(max_loop_seconds=0):
                return super().run(module, device_args)

    with pytest.raises(ir.LimitError, match="max-loop-seconds"):
        difftest.check(hlo(text), 0, backend=Slow())


def test_a_partitioned_module_gets_blame_and_repeats():
    whole = hlo(
        """x = f32[8,4] parameter(0), sharding={devices=[2,1]0,1}\ne = tanh(x), sharding={devices=[2,1]0,1}
        s = reduce(e, f32[] constant(0)), dimensions={0}, to_apply={add f32}\nr = negate(s)"""
    )
    text = """x = f32[4,4] parameter(0)\ne = tanh(x)\np = reduce(e, f32[] constant(0)), dimensions={0}, to_apply={add f32}
        s = all-reduce(p), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true, to_apply={add f32}\nr = negate(s)"""

    def check(text, backend="ref"):
        local = hlo(text, "num_partitions=2")
        return difftest.check(local, normal(8, 4), against=whole, backend=backend, repeat=3)

    assert (check(text).verdict, check(text).runs) == ("pass", 3)
    assert check(text.replace("tanh", "sine")).culprit == "e"
    assert check(text.replace("{{0,1}}", "{{0},{1}}")).culprit == "s"
    faulty = Rewriting(rewrite=lambda b, op: op.operands[0] if op.opcode == "tanh" else None)
    assert check(text, faulty).wrong_op == "%e = f32[8,4] tanh"


# Size


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 100)
    monkeypatch.setattr(expectation, "LARGE", 1000)
    monkeypatch.setattr(stepwise, "SEGMENT_BYTES", 20_000)


@pytest.mark.parametrize("name", ["causal_attention", "cnn_forward", "int4_weight_matmul"])
def test_bounds_in_pieces_are_the_bounds_of_the_whole(monkeypatch, name):
    case = bundled(f"models/{name}")
    whole = flatten(result_bounds(case.module, case.device_args, XLA)[0])
    monkeypatch.setattr(pieces, "PIECE", 500)
    for x, y in zip(
        flatten(result_bounds(case.module, case.device_args, XLA)[0]), whole, strict=True
    ):
        np.testing.assert_allclose([x.low, x.high], [y.low, y.high], rtol=1e-5, atol=1e-6)


def test_a_large_module_is_judged_and_blamed_in_segments(everything_is_large):
    case, said = bundled("models/causal_attention"), []

    def damage(b, op):
        is_victim = op.name == "div.7"
        return b.op("multiply", b.adopt(op), b.full(1.001, op.shape)) if is_victim else None

    with listening(said.append):
        verdict = difftest.check(
            case.module, *case.device_args[0], backend=Rewriting(rewrite=damage)
        )
    assert (verdict.verdict, verdict.culprit) == ("fail", "div.7")
    assert said.count("running a copy that returns every value") > 2
    assert difftest.check(case.module, *case.device_args[0], backend="ref")


def test_a_check_keeps_within_the_limit_that_it_was_admitted_under():
    module, x = hlo("x = f32[4000000] parameter(0)\ny = tanh(x)"), normal(4_000_000)
    with ir.limits(max_array_bytes=3 * x.nbytes), pytest.raises(ir.LimitError, match="judging"):
        difftest.check(module, x, backend=Rewriting(rewrite=lambda *_: 1 // 0))
    tracemalloc.start()
    try:
        with ir.limits(max_array_bytes=4.1 * x.nbytes):
            assert difftest.check(module, x, backend="ref")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4.1 * x.nbytes + 100 * pieces.PIECE


def test_a_flushed_result_is_nan_in_the_type_that_has_no_zero():
    module = hlo("x = f8e8m0fnu[1] parameter(0)\ny = f8e8m0fnu[1] parameter(1)\nz = multiply(x, y)")
    backend = Spoilt(argument=lambda x: np.full_like(x, np.nan), profile=XLA)
    x, least, more = np.float32([[2**-3], [2**-124], [2**-123]]).astype("float8_e8m0fnu")
    assert difftest.check(module, x, least, backend=backend).verdict == "inconclusive"
    assert difftest.check(module, x, more, backend=backend).verdict == "fail"
