"""What was written against a release, or stored by it, keeps working."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from hlocheck import corpus
from hlocheck.difftest.campaign import open_campaign
from hlocheck.difftest.cli import main

RELEASE = Path(__file__).with_name("released") / "65ec157"


def test_the_client_runs_unchanged_and_ends_quietly():
    done = subprocess.run([sys.executable, RELEASE / "client.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the program runs unchanged\n"), done.stderr
    assert "Traceback" not in done.stderr


def test_a_finished_campaign_opens_whole(tmp_path):
    folder = shutil.copytree(RELEASE / "finished", tmp_path / "finished")
    report = open_campaign(folder)
    groups = {
        c.finding.name: [c.examples[0].signature.short_title, c.count, len(c.examples)]
        for c in report.causes
    }
    assert groups == json.loads((RELEASE / "finished.json").read_text())
    assert len({cause.title for cause in report.causes}) == len(groups)
    assert (report.modules, report.interrupted) == (400, False)
    assert all(corpus.load_case(path).expected for path in folder.rglob("*.hlo"))
    assert CliRunner().invoke(main, ["report", str(folder)]).exit_code == 1
    assert all(c.finding.name in (folder / "report.html").read_text() for c in report.causes)


def test_an_interrupted_campaign_goes_on(tmp_path):
    folder = shutil.copytree(RELEASE / "interrupted", tmp_path / "interrupted")
    before = open_campaign(folder)
    words = ["fuzz", "--resume", "--out", str(folder), "-n", str(before.modules + 2), "-j1"]
    result = CliRunner().invoke(main, [*words, "--reduce-time", "0", "--json"])
    after = json.loads(result.stdout)
    assert before.state.pending == [13, 15]
    assert (after["resumed"], after["pending"], after["errors"]) == (True, 0, {})
    assert after["modules"] == before.modules + 2
    assert sum(f["count"] for f in after["findings"]) >= before.state.counts.total() + 2
