"""Other compilers as backends."""

import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import venv

import numpy as np
import pytest
from support import bundled, hlo, normal

from hlocheck import corpus, difftest, ir
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.process.supervisor import Supervisor, WorkerLostError

KNOWN_FAULTS = """atan2_of_folded_zeros constant_unsigned_index_with_top_bit_set
    convolution_crop_low_pad_high integer_power_with_large_exponent
    scatter_s8_index_into_longer_operand update_with_shifted_slice_of_itself""".split()
INTERMITTENT = "sum_of_large_broadcast"
REPORTS = sorted({path.stem for path in (BUNDLED / "reports").glob("*.hlo")} - {INTERMITTENT})

faulty_jaxlib = pytest.mark.skipif(
    importlib.metadata.version("jaxlib") != "0.10.2", reason="these are jaxlib 0.10.2's faults"
)
needs_iree = pytest.mark.skipif(not importlib.util.find_spec("iree"), reason="needs IREE")


def check(name, backend="xla", **options):
    case = bundled(name)
    return difftest.check_replicated(case.module, case.device_args, backend, repeat=1, **options)


@faulty_jaxlib
@pytest.mark.parametrize("name", REPORTS)
def test_xla_fails_just_the_cases_that_it_gets_wrong(name):
    verdict = check(f"reports/{name}")
    assert verdict.verdict == ("fail" if name in KNOWN_FAULTS else "pass"), str(verdict)
    assert bool(verdict.culprit) == (name in KNOWN_FAULTS)


@faulty_jaxlib
def test_the_pass_that_hides_a_fault_of_xla_is_named():
    name = "reports/update_with_shifted_slice_of_itself"
    assert "fusion" in check(name).passes
    assert check(name, disable="fusion")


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
    assert verdict and verdict.tight_fraction >= 0.9, str(verdict)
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
    assert check("models/softmax", "iree").tight_fraction > 0.99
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
