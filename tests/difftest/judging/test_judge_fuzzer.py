"""A seeded, quick run of the fuzzer for the judge, and checks that the fuzzer can see a hole."""

import ast
import inspect

import numpy as np
import pytest
from judge_fuzzer import trials, witness
from judge_fuzzer.trials import HONEST, WRONG, Settings, Trial
from support import normal

from hlocheck.difftest.judging import Judgement
from hlocheck.difftest.oracle.verdict import Verdict

QUICK = Settings(seed=7, xla=0, made_up=0.2)


def test_no_wrong_result_passes_and_no_right_one_fails():
    pytest.importorskip("jax")
    outcomes = [Trial(QUICK, number).run() for number in range(60)]
    assert [x for x in outcomes if x.is_wrong] == []
    # Generated modules often have code that no input reaches, so made-up inputs prove less.
    honest = [x.verdict == "pass" for x in outcomes if (x.truth, x.inputs) == (HONEST, "given")]
    assert sum(honest) >= 0.9 * len(honest) and sum(x.truth == WRONG for x in outcomes) >= 25


@pytest.mark.parametrize(("verdict", "caught"), [("pass", 0), ("fail", 1)])
def test_a_judge_that_always_says_the_same_is_caught(monkeypatch, verdict, caught):
    monkeypatch.setattr(
        trials, "judge", lambda _, args, *__: Judgement(Verdict(verdict, "", ""), args)
    )
    settings = QUICK._replace(made_up=0, families=("motif",))
    assert [n for n in range(6) if Trial(settings, n).run().is_wrong] == [*range(caught, 6, 2)]


def test_the_witness_tells_a_pattern_from_noise():
    exact = normal(64, 64)
    right, other, *honest = (exact + 0.02 * normal(64, 64, seed=n) for n in range(1, 7))
    least = witness.least_error([np.float16])
    assert not witness.clear_error(other, right, honest, least)
    assert witness.clear_error(right * np.float32(32 / 31), right, honest, least)
    assert not witness.clear_error(exact * np.float32(1.0001), exact, [exact], least)


def test_the_witness_shares_no_code_with_the_judge():
    nodes = list(ast.walk(ast.parse(inspect.getsource(witness))))
    assert not any(isinstance(node, ast.ImportFrom) for node in nodes)
    imported = {alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names}
    assert imported == {"numpy", "ml_dtypes"}
