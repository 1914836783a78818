"""The pytest plugin, in a pytest of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import campaign_faults as faults
import numpy as np
import pytest

from hlocheck import ir
from hlocheck.corpus import Case, save_case
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.findings.records import record, verdict_of
from hlocheck.difftest.transform.runs import Run

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["hlocheck"]
X, Y = np.int32([5, 7]), np.int32([1, 2])


def binary(opcode):
    return ir.parse(f"x = s32[2] parameter(0)\ny = s32[2] parameter(1)\nr = {opcode}(x, y)")


def run_pytest(folder, *words):
    """The exit status, and each test's outcome."""
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", PLUGIN, "--junitxml=results.xml", *words],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
    )
    if not (folder / "results.xml").exists():
        return process.returncode, process.stderr.decode()
    return process.returncode, {
        f"{test.get('classname')} {test.get('name')}": [x.get("type", x.tag) for x in test]
        for test in ElementTree.parse(folder / "results.xml").iter("testcase")
    }


def test_cases_are_tests_under_xdist(tmp_path):
    for name, expected in (("right", X + Y), ("wrong", X), ("known", Y)):
        save_case(tmp_path / f"cases/{name}.hlo", Case(binary("add"), [[X, Y]], [[expected]]))
    foreign = ir.parse('y = s32[2] custom-call(), custom_call_target="unheard_of"')
    save_case(tmp_path / "cases/foreign.hlo", Case(foreign, [[]], [[X]]))
    (tmp_path / "cases/not_a_case.hlo").write_text("")
    (tmp_path / "pytest.ini").write_text("[pytest]\nhlo_backend = ref\nhlo_xfail = cases/kn*\n")
    assert run_pytest(tmp_path, "-p", "xdist.plugin", "-n", "2") == (
        1,
        {
            "cases.right.hlo ref": [],
            "cases.wrong.hlo ref": ["failure"],
            "cases.known.hlo ref": ["pytest.xfail"],
            "cases.foreign.hlo ref": ["pytest.skip"],
        },
    )


def test_findings_fail_until_the_fault_is_fixed_or_muted(tmp_path):
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReferenceBackend, "run", ReferenceBackend.run)
        faults.two_wrong_ops()
        for opcode in ("subtract", "maximum"):
            run = Run(binary(opcode), [[X, Y]])
            finding = record(run, "ref", verdict_of(run, "ref"), tmp_path / "findings", 0)
            names[opcode] = f"findings.{finding.name}.hlo ref"
    assert run_pytest(tmp_path) == (0, {name: [] for name in names.values()})
    (tmp_path / "conftest.py").write_text("import campaign_faults\ncampaign_faults.two_wrong_ops()")
    (tmp_path / "findings/muted.txt").write_text("*maximum*")
    assert run_pytest(tmp_path) == (
        1,
        {names["subtract"]: ["failure"], names["maximum"]: ["pytest.xfail"]},
    )


def test_a_bad_backend_is_a_usage_error(tmp_path):
    status, text = run_pytest(tmp_path, "--hlo-backend", "gppu")
    assert (status, "unknown backend 'gppu'" in text) == (pytest.ExitCode.USAGE_ERROR, True)


def test_another_projects_module_and_inputs_are_left_alone(tmp_path):
    for name in ("model", "pointer"):
        (tmp_path / f"{name}.hlo").write_text(str(binary("add")))
    np.savez(tmp_path / "model.npz", x=X, y=Y)
    (tmp_path / "pointer.npz").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "test_own.py").write_text("def test_own(): pass")
    assert run_pytest(tmp_path) == (0, {"test_own test_own": []})
    status, tests = run_pytest(tmp_path, "--hlo-backend=ref")
    assert (status, sorted(tests)) == (1, ["pointer.hlo ref", "test_own test_own"])
