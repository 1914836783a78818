from xml.etree import ElementTree

import make_corpus
import numpy as np
import pytest
from support import bundled

from hlocheck import corpus, ir
from hlocheck.corpus import runner
from hlocheck.corpus.checks import compare
from hlocheck.difftest.backends import GpuBackend, ReferenceBackend
from hlocheck.ir.ops import RULES

CASES = corpus.find_cases()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["ref", "gpu"])
def test_the_projects_own_cases(device, backend, name):
    executor = (
        GpuBackend({"device": device, "verify_passes": True})
        if backend == "gpu"
        else ReferenceBackend()
    )
    (outcome,) = corpus.run_cases({name: CASES[name]}, executor.run)
    assert outcome.status == "pass", outcome.detail


def test_every_opcode_has_a_case():
    assert {op.opcode for path in CASES.values() for op in ir.load(path).entry.walk()} == set(RULES)


def test_the_opcode_cases_match_their_source():
    assert {f"opcodes/{row[0]}" for row in make_corpus.CASES} == {
        n for n in CASES if n.startswith("opcodes/")
    }
    for row in make_corpus.CASES:
        built, stored = make_corpus.build(*row), bundled(f"opcodes/{row[0]}")
        assert (str(built.module), built.check) == (str(stored.module), stored.check)
        for ours, theirs in (
            (built.expected, stored.expected),
            (built.device_args, stored.device_args),
        ):
            assert [x.tobytes() for own in ours for x in own] == [
                x.tobytes() for own in theirs for x in own
            ]


@pytest.mark.parametrize(
    ("check", "got", "status"),
    [
        ("bits", [0.0, 8], "fail"),
        ("eq", [0.0, 8], "pass"),
        ("ulp:1", [0, 8.000001], "pass"),
        ("ulp:1", [0, 8.0001], "miss"),
        ("abs:0.1", [0, 8.2], "miss"),
        ("scaled:0.01", [0.07, 8], "pass"),
        ("abs:9", [np.nan, 8], "miss"),
    ],
)
def test_checks(check, got, status):
    assert compare(np.float32(got), np.float32([-0.0, 8]), check)[0] == status


def test_expected_failures_filters_and_junit():
    def broken(module, device_args):
        return [np.zeros(3, np.int8)]

    cases = {
        name: CASES[name] for name in ("opcodes/add_wraps", "opcodes/add_zeros", "opcodes/or_bits")
    }
    outcomes = list(corpus.run_cases(cases, broken, opcodes=["add"], expected_failures=["*_zeros"]))
    assert [outcome.status for outcome in outcomes] == ["fail", "expected-fail"]
    suite = ElementTree.fromstring(runner.junit_suites({"s": outcomes}))
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("2", "1", "1")
    (fixed,) = corpus.run_cases(
        cases, ReferenceBackend().run, opcodes=["or"], expected_failures=["or_bits"]
    )
    assert fixed.status == "unexpected-pass"


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"version": 99}, "format version 99"),
        ({"x": np.zeros(3)}, r"needs arg0: s8\[3\]"),
        ({"arg0": np.array([{}], object)}, "not a plain"),
    ],
)
def test_bad_input_files(tmp_path, arrays, words):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(ir.InputError, match=words):
        corpus.load_inputs(tmp_path / "x.npz", bundled("opcodes/add_wraps").module)
