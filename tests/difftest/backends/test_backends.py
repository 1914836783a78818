"""Other compilers as backends."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import signal
import sys
import venv

import numpy as np
import pytest
from support import bundled, hlo, normal

from hlocheck import corpus, difftest, ir
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.backends.xla import sorted_out
from hlocheck.difftest.findings.known import measured
from hlocheck.difftest.process.supervisor import Supervisor, WorkerLostError

JAXLIB = importlib.metadata.version("jaxlib")
KNOWN_FAULTS = {}
"""By version of jaxlib, the cases that XLA:CPU gets wrong."""
for row in measured("xla"):
    if row.get("failure") == "wrong result":
        KNOWN_FAULTS.setdefault(row["device"].split()[1].rstrip(","), []).append(row["case"])
INTERMITTENT = "sum_of_large_broadcast"
REPORTS = {
    f"reports/{p.stem}" for p in (BUNDLED / "reports").glob("*.hlo") if p.stem != INTERMITTENT
}
EVER_WRONG = {name for names in KNOWN_FAULTS.values() for name in names}
SAMPLE = """xla/folded_convolution_saturates xla/power_with_exponent_over_63 xla/expm1_of_f16_in_steps
    xla/log1p_of_f64_near_minus_two_fifths""".split()

needs_iree = pytest.mark.skipif(not importlib.util.find_spec("iree"), reason="needs IREE")


def check(name, backend="xla", **options):
    case = bundled(name)
    return difftest.check_replicated(case.module, case.device_args, backend, repeat=1, **options)


def wrong_here(name):
    """For a test that needs a fault. On a version with no record, it may have been mended."""
    if JAXLIB not in KNOWN_FAULTS and check(name):
        pytest.skip(f"jaxlib {JAXLIB} gets {name} right")
    return name


@pytest.mark.parametrize("name", sorted({*REPORTS, *SAMPLE}))
def test_xla_fails_just_the_cases_that_it_gets_wrong(name):
    verdict = check(name)
    if JAXLIB in KNOWN_FAULTS or name not in EVER_WRONG:
        is_wrong = name in KNOWN_FAULTS.get(JAXLIB, ())
        assert verdict.verdict == ("fail" if is_wrong else "pass"), str(verdict)
    assert (verdict.verdict, bool(verdict.culprit)) in [("fail", True), ("pass", False)]


def test_the_pass_that_hides_a_fault_of_xla_is_named():
    name = wrong_here("xla/folded_convolution_saturates")
    assert "constant_folding" in check(name).passes
    assert check(name, disable="constant_folding")


@pytest.mark.parametrize(
    "name",
    [
        "models/softmax_f16",
        "models/fp8_matmul",
        "models/cg_solver",
        "optimized/transposed_conv",
        "collectives/all_gather_permuted_2x4",
        "collectives/data_parallel_step_4_optimized",
        "sharded/shard_map_shardy",
        "sharded/while_propagated",
    ],
)
def test_xla_passes_real_programs_tightly(name):
    verdict = check(name)
    assert verdict, str(verdict)
    assert verdict.device.startswith("jaxlib")


def test_xla_takes_tuples_tokens_and_aliases():
    text = """p = (f32[3], token[], (s32[])) parameter(0)\nx = get-tuple-element(p), index=0
        r = tuple(after-all(), tuple(negate(x)), x)"""
    x = normal(3)
    module = hlo(text, "input_output_alias={ {1,0}: (0, {0}) }")
    token, (negated,), same = get_backend("xla").run(module, [[(x, None, (np.int32(1),))]])[0]
    assert (token, negated.tolist(), same.tolist()) == (None, (-x).tolist(), x.tolist())


def test_excess_precision_is_only_rounding_unless_strict():
    module = hlo("x = bf16[64] parameter(0)\ny = multiply(x, x)\nr = f32[64] convert(y)")
    x = normal(64).astype(ir.element_type("bf16").dtype)
    lenient = difftest.check(module, x, backend="xla", repeat=1)
    assert lenient and "only by rounding" in lenient.message and "--strict" in lenient.message
    strict = difftest.check(module, x, backend="xla", strict=True, repeat=1)
    assert strict.verdict == "fail" and "without --strict, it passes" in strict.message
    assert difftest.check(module, x, backend="xla", strict=True, xla_allow_excess_precision=False)


def test_s1_is_not_mistaken_for_pred():
    module = hlo("x = s32[1] parameter(0)\ny = s1[1] convert(x)")
    verdict = difftest.check(module, np.int32([1]), backend="xla")
    assert verdict.verdict == "unsupported" and "%y" in verdict.message


def test_what_xla_lacks_is_unsupported():
    verdict = check("collectives/ragged_all_to_all_4")
    assert verdict.verdict == "unsupported" and "ragged-all-to-all" in verdict.message


def test_a_hang_is_an_error_and_the_next_run_works():
    endless = """x = s32[] parameter(0)
        r = while(x), condition={ a = s32[] parameter(0)\nc = compare(a, s32[] constant(0)), direction=GT },
        body={ a = s32[] parameter(0)\nb = or(a, a) }"""
    backend = get_backend("xla", timeout=120)
    assert backend.run(hlo(endless), [[np.int32(0)]]) == [0]
    with pytest.raises(WorkerLostError, match=r"within 0\.5 s"):
        get_backend("xla", timeout=0.5).run(hlo(endless), [[np.int32(1)]])
    assert backend.run(hlo(endless), [[np.int32(-1)]]) == [-1]


def test_a_death_between_two_calls_does_not_shift_the_answers():
    worker = Supervisor("os")
    try:
        first = worker.call("getpid", 60)
        os.kill(first, signal.SIGABRT)
        with contextlib.suppress(ir.ExecutionError):  # It may not be known yet.
            worker.call("getcwd", 60)
        assert worker.call("fspath", 60, path="one") == "one"
        assert worker.call("fspath", 60, path="two") == "two"
    finally:
        worker.stop()


@pytest.mark.skipif(not os.path.exists("/proc/self/oom_score_adj"), reason="needs Linux")
def test_the_compiler_is_the_first_to_be_killed_when_memory_runs_out():
    worker = Supervisor("os")
    try:
        with open(f"/proc/{worker.call('getpid', 60)}/oom_score_adj") as score:
            assert int(score.read()) == 1000
    finally:
        worker.stop()


def test_a_crash_is_an_error_and_the_worker_goes_on():
    worker = Supervisor("os")
    try:
        first = worker.call("getpid", 60)
        assert worker.call("getpid", 60) == first
        with pytest.raises(ir.ExecutionError, match="the process died"):
            worker.call("abort", 60)
        assert worker.call("getpid", 60) != first
    finally:
        worker.stop()


@pytest.mark.parametrize(
    ("backend", "options", "complaint"),
    [
        ("xal", {}, "unknown backend 'xal'.*xla"),
        ("xla", {"python": "/no/such/place"}, "neither an interpreter nor an environment"),
        ("xla", {"timeout": "soon"}, "positive number of seconds"),
        ("xla", {"vector_width": 4}, "no option 'vector_width'"),
        ("xla", {"xla_no_such_option": True}, "xla_no_such_option"),
        ("xla", {"flags": "--xla_no_such_flag"}, "xla_no_such_flag"),
        ("command", {}, "give the command"),
        ("command", {"run": "no-such-program"}, "no program no-such-program"),
        ("command", {"run": "true", "format": "onnx"}, "one of hlo, stablehlo"),
        ("iree", {"disable": "x"}, "no option 'disable'"),
    ],
)
def test_bad_options_are_named(backend, options, complaint):
    with pytest.raises(ir.InputError, match=complaint):
        difftest.check(hlo("x = f32[] constant(1)"), backend=backend, **options)


def test_an_environment_without_jax_says_what_to_install(tmp_path):
    venv.create(tmp_path)
    with pytest.raises(ir.InputError, match=r"No module named.*`xla` extra"):
        get_backend("xla", python=str(tmp_path)).require_available()


@needs_iree
def test_iree():
    assert check("models/softmax", "iree").verdict == "pass"
    assert check("collectives/psum_2", "iree").verdict == "unsupported"


_PLUGIN = """
from hlocheck import difftest, ref

class Scaled:
    name, device, profile = "scaled", "an abacus", difftest.Profile()

    def __init__(self, factor=1):
        self.factor = factor

    def require_available(self):
        pass

    def run(self, module, device_args):
        return [ref.run(module, *args) * self.factor for args in device_args]
"""


def test_a_package_adds_a_backend_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "abacus.py").write_text(_PLUGIN)
    (info := tmp_path / "abacus-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hlocheck.backends]\nscaled = abacus:Scaled\n")
    monkeypatch.syspath_prepend(tmp_path)
    case = corpus.load_case(BUNDLED / "models/softmax.hlo")
    assert difftest.check(case.module, *case.device_args[0], backend="scaled").device == "an abacus"
    assert difftest.check(case.module, *case.device_args[0], backend="scaled", factor=2).failure
    with pytest.raises(ir.InputError, match="cannot make backend scaled"):
        get_backend("scaled", size=3)


def test_a_backend_needs_no_entry_point(tmp_path, monkeypatch):
    (tmp_path / "counting_frame.py").write_text(_PLUGIN + "\nready = Scaled()")
    monkeypatch.syspath_prepend(tmp_path)
    module, x = hlo("x = f32[3] parameter(0)\ny = abs(x)"), normal(3)
    assert difftest.check(module, x, backend="counting_frame:ready")
    assert difftest.check(module, x, backend="counting_frame:Scaled", factor=2).failure
    with pytest.raises(ir.InputError, match=r"cannot make backend.*no attribute 'other'"):
        get_backend("counting_frame:other")


def test_the_documented_backend_runs_the_sharded_cases_too():
    page = (BUNDLED.parents[1] / "docs/backends.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], made := {})
    cases = corpus.find_cases([BUNDLED / "sharded", BUNDLED / "collectives"])
    assert {x.status for x in corpus.run_cases(cases, made["MyBackend"]().run)} == {"pass"}


_PROGRAM = """
import os, sys, time, numpy as np
module, inputs, outputs, mood = sys.argv[1:]
text, x = open(module).read(), np.load(inputs)["arg0"]
if mood == "refuses": print("no abs here"); sys.exit(3)
if mood == "dies": os.abort()
if mood == "hangs": time.sleep(60)
if mood != "forgets": np.savez(outputs, out0=x if mood == "errs" or mood not in text else abs(x))
"""


@pytest.mark.parametrize(
    ("mood", "options", "outcome", "said"),
    [
        ("ENTRY", {}, ("pass", None), ""),
        ("stablehlo.abs", {"format": "stablehlo"}, ("pass", None), ""),
        ("errs", {}, ("fail", "wrong result"), ""),
        ("refuses", {}, ("unsupported", None), "no abs here"),
        ("dies", {}, ("fail", "crash"), "SIGABRT"),
        ("forgets", {}, ("fail", "crash"), "out.npz"),
        ("hangs", {"timeout": 0.5}, ("fail", "hang"), "no answer"),
    ],
)
def test_a_command_is_a_backend(tmp_path, mood, options, outcome, said):
    (script := tmp_path / "my compiler; $x.py").write_text(_PROGRAM)
    run = f"{shlex.join([sys.executable, str(script)])} {{module}} {{inputs}} {{outputs}} {mood}"
    module = hlo("x = f32[8] parameter(0)\ny = abs(x)")
    verdict = difftest.check(module, normal(8), backend="command", run=run, **options)
    assert (verdict.verdict, verdict.failure) == outcome and said in verdict.message, str(verdict)


@pytest.mark.parametrize(
    "name", ["optimized/softmax", "collectives/psum_2", "sharded/matmul_gspmd"]
)
def test_a_module_written_as_stablehlo_keeps_its_meaning_and_its_devices(tmp_path, name):
    case = bundled(name)
    (tmp_path / "m.mlir").write_text(ir.to_stablehlo(case.module))
    module = ir.load(tmp_path / "m.mlir")
    assert module.num_partitions == case.module.num_partitions
    assert difftest.check_replicated(module, case.device_args, "ref", against=case.module)


@pytest.mark.parametrize(
    ("stage", "kind"),
    [("pipeline-start", ir.UnsupportedError), ("operand_upcaster", ir.ExecutionError)],
)
def test_a_module_that_a_pass_made_invalid_is_no_refusal(stage, kind):
    said = f"INVALID_ARGUMENT: during context [hlo verifier]: bad layout\n\nFailed after {stage}"
    assert type(sorted_out(ir.ExecutionError(said))) is kind


@pytest.mark.parametrize(
    ("said", "signal", "kind"),
    [
        ("UNKNOWN: <unknown>:0: error: loc(\"s\"): 'scf.if' op is not supported", "", ir.ExecutionError),
        ("UNKNOWN: <unknown>:0: error: operand #0 does not dominate this use", "", ir.ExecutionError),
        ("Check failed: Accept(this) is OK (INVALID_ARGUMENT: Window", "SIGABRT", ir.ExecutionError),
        ("INTERNAL: RET_CHECK failure (a.cc:1) unsupported layout", "", ir.ExecutionError),
        ("UNKNOWN: <unknown>:0: error: 'mhlo.x' op can't be translated", "", ir.UnsupportedError),
        ("UNIMPLEMENTED: atanh", "", ir.UnsupportedError),
    ],
)  # fmt: skip
def test_an_internal_error_of_xla_is_a_crash(said, signal, kind):
    error = ir.ExecutionError(said)
    error.signal = signal
    valid = str(hlo("x = f32[2] parameter(0)\ny = negate(x)"))
    assert (
        type(sorted_out(error)) is type(difftest.get_backend("xla").explained(error, valid)) is kind
    )


def test_what_only_the_bridge_refuses_is_no_crash():
    verdict = difftest.check(hlo("x = c64[2] parameter(0)\ny = cbrt(x)"), backend="xla")
    assert verdict.verdict == "unsupported" and "error: " in verdict.message, str(verdict)


REGROUPED = {
    "complex constants": (
        "x = c64[1] parameter(0)\nc = c64[1] constant({(-0.42, 0.7)})\ns = add(c, x)\ny = subtract(s, c)",
        [np.complex64([1e-20 - 1j])],
    ),
    "a power of merged exponents": (
        """a = f32[1] parameter(0)\nb = f32[1] parameter(1)\nn = f32[1] parameter(2)
        x = exponential(a)\ny = exponential(b)\np = multiply(x, y)\nz = power(p, n)""",
        np.float32([[np.inf], [1], [0]]),
    ),
    "a reduction of one element": (
        """x = f64[32,1] parameter(0)\nq = multiply(x, x)\nzero = f64[] constant(0)
        s = f64[32] reduce(q, zero), dimensions={1}, to_apply={add f64}
        b = f64[32,1] broadcast(s), dimensions={0}\ny = sqrt(b)""",
        [np.float64([[2.0**-512], [1e200], [0.1], [1e-200]] * 8)],
    ),
    "a subnormal product that is fused": (
        """x = bf16[4] parameter(0)\ny = f32[4] parameter(1)\nc = bf16[] constant(0.17675781)
        b = bf16[4] broadcast(c), dimensions={}\np = multiply(x, b)\nw = f32[4] convert(p)
        z = subtract(w, y)""",
        [
            np.uint16([33328, 652, 33288, 400]).view(ir.types.BF16.dtype),
            np.float32([4.3713696e-38, 4.3713696e-38, 5.5101298e-38, 5.5101298e-38]),
        ],
    ),
}


@pytest.mark.parametrize("name", REGROUPED)
def test_xla_is_not_failed_for_what_it_may_regroup(name):
    text, args = REGROUPED[name]
    verdict = difftest.check(hlo(text), *args, backend="xla", repeat=1)
    assert verdict.verdict != "fail", str(verdict)
