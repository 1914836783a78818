import json

import numpy as np
import pytest
from click.testing import CliRunner

from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.cli import main

ATTENTION = BUNDLED / "models/causal_attention.hlo"


def hlocheck(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in words else result.output


def test_diff_passes_and_names_the_device(device):
    status, text = hlocheck("diff", ATTENTION)
    assert status == 0
    assert f"pass on gpu ({device.name})" in text


@pytest.mark.parametrize(
    ("text", "status", "verdict"),
    [
        ("x = f32[2] parameter(0)\ny = f32[3] negate(x)", 2, "error"),
        ('y = f32[] custom-call(), custom_call_target="unheard_of"', 3, "unsupported"),
        (
            "y = f32[9] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_normal",
            3,
            "inconclusive",
        ),
        ("y = f32[99] constant({...})", 2, "error"),
    ],
)
def test_diff_statuses(tmp_path, text, status, verdict):
    (tmp_path / "m.hlo").write_text(text)
    code, (row,) = hlocheck("diff", tmp_path / "m.hlo", "--json")
    assert (code, row["verdict"], row["culprit"]) == (status, verdict, None)


def test_constants_are_filled_when_asked(tmp_path):
    (tmp_path / "m.hlo").write_text("c = f32[99] constant({...})\nr = add(c, c)")
    assert hlocheck("diff", tmp_path / "m.hlo", "--fill-constants")[0] == 0


def test_verify_goes_on_after_a_bad_file(tmp_path):
    (tmp_path / "bad.hlo").write_text("\nx = f32[2] frobnicate()")
    status, text = hlocheck("verify", tmp_path / "bad.hlo", tmp_path / "none.hlo", ATTENTION)
    assert status == 2
    assert all(
        words in text for words in ("bad.hlo:2:12: unknown opcode", "cannot read", ": valid")
    )


def test_run_reads_inputs_saves_results_and_profiles(tmp_path):
    (tmp_path / "m.hlo").write_text("x = s32[2] parameter(0)\nsquare = multiply(x, x)")
    np.save(tmp_path / "x.npy", np.int32([3, 4]))
    status, text = hlocheck(
        "run",
        tmp_path / "m.hlo",
        "--inputs",
        tmp_path / "x.npy",
        "--out",
        tmp_path / "m.npz",
        "--profile",
    )
    assert (status, "square" in text) == (0, True)
    assert np.load(tmp_path / "m.npz")["out0"].tolist() == [9, 16]
    assert (
        hlocheck(
            "corpus", tmp_path, "--backend", "ref", "--by-opcode", "--junit", tmp_path / "j.xml"
        )[0]
        == 0
    )


def test_compile():
    status, plan = hlocheck("compile", ATTENTION, "--arch", "sm_80", "--json")
    assert (status, plan["arch"], plan["spill_bytes"]) == (0, "sm_80", 0)
    assert (
        plan["launches"]
        < hlocheck("compile", ATTENTION, "-O", "disable=fusion", "--json")[1]["launches"]
    )


def test_a_campaign_does_not_depend_on_its_workers(tmp_path):
    reports = [
        hlocheck(
            "fuzz",
            "-n",
            6,
            "--seed",
            1,
            "--devices",
            "1,2",
            "-j",
            jobs,
            "--out",
            tmp_path,
            "--json",
        )
        for jobs in (1, 2)
    ]
    assert [(status, r["modules"], r["findings"]) for status, r in reports] == [(0, 6, [])] * 2
    assert reports[0][1]["coverage"] == reports[1][1]["coverage"]


@pytest.mark.parametrize(
    "words",
    [
        ["fuzz", "--ops", "addd"],
        ["fuzz", "-O", "speed=11"],
        ["fuzz", "--devices", "0"],
        ["corpus", "/no/such"],
        ["run"],
    ],
)
def test_bad_usage(words):
    assert hlocheck(*words)[0] == 2


def test_doctor(device):
    status, facts = hlocheck("doctor", "--json")
    assert (status, facts["gpu"]) == (0, f"works, on {device.name}")
