"""Cases on a backend: the judge decides on a miss, and a crash or a hang fails one case alone."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from support import hlo, normal

from hlocheck import corpus, ir
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.cli import main
from hlocheck.difftest.judging.cases import run_judged

BF16 = ml_dtypes.bfloat16
SUM = "x = f32[8,500] parameter(0)\nz = f32[] constant(0)\ns = f32[8] reduce(x, z), dimensions={1}, to_apply={add f32}"
ADD = "x = bf16[64] parameter(0)\ny = add(x, x)"
X, HALVES = np.abs(normal(8, 500)), normal(64).astype(BF16)
IN_ORDER, EXACT = np.cumsum(X, axis=1)[:, -1], X.sum(axis=1, dtype=np.float64).astype(np.float32)
ONE_ULP_OFF = ((HALVES + HALVES).view(np.uint16) + 1).view(BF16)


class Giving(ReferenceBackend):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def run(self, module, device_args):
        return [self.result] if self.result is not None else super().run(module, device_args)


@pytest.mark.parametrize(
    ("text", "x", "result", "expected", "status", "words"),
    [
        (SUM, X, IN_ORDER, EXACT, "close", "differ under eq"),
        (SUM, X, None, IN_ORDER, "close", "differ under eq"),
        (SUM, X, EXACT * np.float32(1 + 9e-5), EXACT, "fail", "verdict on this result"),
        (ADD, HALVES, ONE_ULP_OFF, HALVES + HALVES, "fail", "this result is fail"),
        (ADD, HALVES, None, ONE_ULP_OFF, "fail", "expected values get fail"),
    ],
    ids=range(5),
)
def test_a_miss_is_close_only_if_the_judge_allows_it(
    tmp_path, text, x, result, expected, status, words
):
    corpus.save_case(path := tmp_path / "a.hlo", corpus.Case(hlo(text), [[x]], [[expected]], "eq"))
    outcome = run_judged(Giving(result), frozenset(), ("a", path))
    assert outcome.status == status and words in outcome.detail, outcome


def run_on_constants(folder, *words):
    for n in range(3):
        module = ir.parse(f"HloModule case{n}\nx = s32[] constant({n})")
        corpus.save_case(
            folder / f"case{n}.hlo", corpus.Case(module, [()], [[np.int32(min(n, 1))]])
        )
    result = CliRunner().invoke(main, ["corpus", str(folder), "-j1", *map(str, words)])
    return result.exit_code, result.output


def test_a_case_that_crashes_or_hangs_fails_alone(tmp_path):
    status, said = run_on_constants(tmp_path, "-b", "support:Unreliable", "--timeout", 12)
    assert status == 1 and "case0: fail: the process died" in said and "2 fail, 1 pass" in said
    assert "case2: fail: no answer within 12 s" in said


@pytest.mark.parametrize(
    ("line", "encoding", "status", "words"),
    [
        ("case2", "utf-16", 0, "1 expected-fail"),
        ("ref: ./case2.hlo\t# Müller’s", "cp1252", 0, "1 expected-fail"),
        ("csae2", "utf-8", 1, "known:2: 'csae2' fits no case"),
        ("rfe: case2", "utf-8", 2, "known:2: there is no backend 'rfe'"),
    ],
)
def test_expected_failures_as_people_write_them(tmp_path, line, encoding, status, words):
    (tmp_path / "known").write_bytes(f"\r\n{line}\r\n".encode(encoding))
    found, said = run_on_constants(tmp_path, "-b", "ref", "--expected-failures", tmp_path / "known")
    assert found == status and words in said
