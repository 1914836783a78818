"""`diff` judges a result that was computed elsewhere: in a file, or in a snapshot."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from hlocheck import ir
from hlocheck.difftest.cli import main

MODULE = """x = f32[2,3] parameter(0)
y = f32[3,2] transpose(x), dimensions={1,0}
n = s32[] constant(7)
r = tuple(y, n)"""
X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
JOB = """
import jax, jax.numpy as jnp, numpy as np
def mixed(a, b, c, d, e):
    return a + 1, b.T * 2, ~c, d * d, e - 1
ints = np.arange(-3, 3, dtype=np.int32).reshape(2, 3)
halves, nibbles = np.array([1, 2.5], jnp.bfloat16), np.array([-3, 2], jnp.int4)
jax.block_until_ready(jax.jit(mixed)(halves, ints, ints > 0, np.complex64([1 + 2j]), nibbles))
"""


def diff(*words):
    result = CliRunner().invoke(main, ["diff", *map(str, words), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)[0]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.hlo").write_text(MODULE)
    np.save("x.npy", X)
    return "m.hlo", "--inputs", "x.npy", "--outputs"


def test_outputs_may_be_saved_in_any_usual_way(files):
    np.savez("plain.npz", X.T, 7)
    np.savez("case.npz", out0=X.T, out1=np.int32(7))
    np.savez("named.npz", count=7, y=np.float64(X.T))
    np.save("y.npy", X.T), np.save("n.npy", 7)
    for name in ("plain.npz", "case.npz", "named.npz", "y.npy,n.npy"):
        status, row = diff(*files, name)
        assert (status, row["origin"]) == (0, "recording"), row


def test_a_wrong_output_fails_and_is_saved(files):
    np.savez("y.npz", X.reshape(3, 2), 7)
    status, row = diff(*files, "y.npz", "--profile", "tpu", "--out", "found")
    assert (status, row["failure"]) == (1, "wrong result")
    assert diff(*shlex.split(row["replay"])[2:])[0] == 1


def test_outputs_that_cannot_be_judged_are_bad_input(files):
    np.savez("short.npz", X.T), np.savez("turned.npz", X, 7), np.savez("y.npz", X.T, 7)
    for words, complaint in [
        ([*files, "short.npz"], "but the module needs"),
        ([*files, "turned.npz"], "must be f32[3,2]"),
        (["m.hlo", "--outputs", "y.npz"], "--inputs"),
        (["m.hlo", "--profile", "tpu"], "--outputs"),
    ]:
        status, row = diff(*words)
        assert status == 2 and complaint in row["message"], row


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    flags = f"--xla_dump_to={folder} --xla_dump_hlo_snapshots --xla_dump_hlo_as_text"
    variables = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", JOB], env=os.environ | variables, check=True)
    return next(folder.glob("*mixed*.snapshot.*.pb"))


def test_a_snapshots_arrays_are_read(snapshot):
    (source,) = ir.find_modules(snapshot)
    found = source.snapshot(source.load())
    assert found.device_args[0][4].tolist() == [-3, 2]
    assert found.result[1].tolist() == [[-6, 0], [-4, 2], [-2, 4]]
    status, row = diff(snapshot)
    assert (status, row["origin"]) == (0, "recording") and "before optimisation" in row["judged"]


def test_a_snapshot_of_a_wrong_run_fails(snapshot, tmp_path):
    alone = tmp_path / snapshot.name
    right, wrong = (np.complex64([value]).tobytes() for value in (-3 + 4j, 3 + 4j))
    alone.write_bytes(snapshot.read_bytes().replace(right, wrong))
    status, row = diff(alone)
    assert status == 1 and "after optimisation" in row["message"], row
    assert diff(alone, "--inputs", alone, "-b", "ref")[1]["origin"] == "interpreted"
