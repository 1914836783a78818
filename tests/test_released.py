"""What was written against a release, or stored by it, keeps working.

Each `finished.json` has the title, count, number of examples and known fault of every cause, as
release 0970893 grouped them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from hlocheck import corpus
from hlocheck.difftest.campaign import open_campaign
from hlocheck.difftest.cli import main

RELEASED = Path(__file__).with_name("released")


def run(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_client_runs_unchanged_and_ends_quietly():
    done = run(RELEASED / "0970893" / "client.py")
    assert (done.returncode, done.stdout) == (0, "the program runs unchanged\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("release", "modules"), [("65ec157", 400), ("0970893", 240)])
def test_a_finished_campaign_opens_whole(tmp_path, release, modules):
    folder = shutil.copytree(RELEASED / release / "finished", tmp_path / "finished")
    before, report = files_in(folder), open_campaign(folder)
    groups = {
        c.finding.name: [c.title, c.count, len(c.examples), c.known and c.known.case]
        for c in report.causes
    }
    assert groups == json.loads((RELEASED / release / "finished.json").read_bytes())
    assert (report.modules, report.doubts(), report.warnings) == (modules, [], [])
    assert all(c.is_regression == (release == "0970893") for c in report.causes)
    assert all(corpus.load_case(path).expected for path in folder.rglob("*.hlo"))
    assert CliRunner().invoke(main, ["report", str(folder)]).exit_code == 1
    assert all(c.finding.name in (folder / "report.html").read_text() for c in report.causes)
    assert before.items() <= files_in(folder).items()


@pytest.mark.parametrize(("release", "pending"), [("65ec157", [13, 15]), ("0970893", [0, 1, 3])])
def test_an_interrupted_campaign_goes_on(tmp_path, release, pending):
    folder = shutil.copytree(RELEASED / release / "interrupted", tmp_path / "interrupted")
    before = open_campaign(folder)
    words = ["fuzz", "--resume", "--out", str(folder), "-n", str(before.modules + 2), "-j1"]
    result = CliRunner().invoke(main, [*words, "--reduce-time", "0", "--json"])
    after = json.loads(result.stdout)
    assert before.state.pending == pending
    assert (after["resumed"], after["pending"], after["errors"]) == (True, 0, {})
    assert (after["modules"], after["warnings"]) == (before.modules + 2, [])
    found = sum(finding["count"] for finding in after["findings"])
    assert found >= before.state.counts.total() + len(pending)


@pytest.mark.parametrize(
    "script",
    ["65ec157/finished/wrong-result-96cb855be0.py", "0970893/finished/wrong-result-2c404f12d2.py"],
)
def test_a_stored_script_for_xla_runs(script):
    done = run(RELEASED / script)
    assert "WRONG: " in done.stderr or done.stdout == "right\n", done.stderr


def test_a_stored_script_that_imports_hlocheck_runs():
    done = run(RELEASED / "0970893" / "script_for_gpu.py")
    assert (done.returncode, done.stdout) == (0, "right\n"), done.stderr
