"""Campaigns against faults planted in the ref backend."""

import errno
import json
import os
import shlex
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import campaign_faults as faults
import numpy as np
import pytest
from campaign_faults import OPS, TYPES, eventually, is_running
from click.testing import CliRunner

from hlocheck import ir
from hlocheck.corpus import Case, save_case
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.campaign import Settings, coordinator, open_campaign, run_campaign, triage
from hlocheck.difftest.campaign.journal import Journal
from hlocheck.difftest.campaign.state import EPOCH
from hlocheck.difftest.cli import main
from hlocheck.difftest.findings.causes import Cause
from hlocheck.difftest.process.supervisor import WorkerLostError
from hlocheck.difftest.process.workers import Worker


def hlocheck(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in words else result.output


@pytest.fixture
def settings(tmp_path, monkeypatch):
    # A fault that is planted in this process goes when the test ends.
    monkeypatch.setattr(ReferenceBackend, "run", ReferenceBackend.run)
    return Settings("ref", ops=OPS, types=TYPES, max_elements=64, folder=tmp_path / "out")


def short(cause):
    return cause.examples[0].signature.short_title


def counts(report):
    return {short(cause): cause.count for cause in report.causes}


def stop_at(modules):
    def progress(report):
        if report.modules >= modules:
            raise KeyboardInterrupt

    return progress


def test_each_fault_is_one_entry_and_its_repeats_are_not_reduced(settings, monkeypatch):
    reductions, investigate = [], triage.investigate
    monkeypatch.setattr(
        triage, "investigate", lambda *args: reductions.append(1) or investigate(*args)
    )
    report = run_campaign(replace(settings, prepare=faults.two_wrong_ops), 160, None)
    assert sorted(map(short, report.causes)) == [
        "wrong result: maximum",
        "wrong result: subtract",
    ]
    assert sum(counts(report).values()) == report.verdicts["fail"] > 4 * len(reductions)
    assert sorted(map(str, settings.folder.glob("*.hlo"))) == sorted(
        finding.file for finding in report.findings
    )
    for finding in report.findings:
        assert finding.instructions <= 4
        assert hlocheck(*shlex.split(finding.replay)[1:])[0] == 1


def test_once_triage_has_had_its_share_no_repeat_is_reduced(settings, monkeypatch):
    repeated = Cause.repeated
    monkeypatch.setattr(Cause, "repeated", lambda *args: repeated(*args) if args[2] else None)
    faults.two_wrong_ops()
    settings, examples = replace(settings, ops=("subtract",), types=("s32",)), []
    for share in (-1, float("inf")):
        monkeypatch.setattr(coordinator, "_TRIAGE_SHARE", share)
        report = run_campaign(replace(settings, folder=settings.folder / str(share)), 4, None)
        examples.append(sum(len(cause.examples) for cause in report.causes))
    assert examples[0] == 1 < examples[1]


def test_crashes_and_refusals_are_grouped_by_what_they_say(settings):
    settings = replace(settings, prepare=faults.complaints)
    report = run_campaign(settings, 48, None)
    assert {short(cause): len(cause.examples) for cause in report.causes} == {
        "crash: no register for % of SHAPE": 1,
        "unsupported: %: cannot subtract N integers": 1,
    }
    quiet = run_campaign(replace(settings, refusals=False), 48, None)
    assert [finding.failure for finding in quiet.findings] == ["crash"]
    assert quiet.state.refusals == {"%: cannot subtract N integers": report.verdicts["unsupported"]}


@pytest.mark.parametrize("how", ["title", "finding", "list"])
def test_muting(settings, tmp_path, how):
    settings = replace(settings, prepare=faults.two_wrong_ops)
    first = run_campaign(settings, 32, None)
    (known,) = (cause for cause in first.causes if "maximum" in cause.title)
    other = replace(settings, seed=1, folder=tmp_path / "other")
    if how == "list":
        other.folder.mkdir()
        (other.folder / "muted.txt").write_text("# Reported.\nwrong result: maximum\n")
    else:
        other = replace(other, mute=("*: max*" if how == "title" else known.finding.file,))
    report = run_campaign(other, 32, None)
    assert list(counts(report)) == ["wrong result: subtract"]
    assert list(map(short, report.muted)) == ["wrong result: maximum"]


@pytest.mark.parametrize(("failure", "entries"), [("crash", 0), ("wrong result", 1)])
def test_a_failure_that_happens_once_is_kept_but_only_a_wrong_result_is_a_finding(
    settings, failure, entries
):
    faults.once(failure)
    report = run_campaign(settings, 16, None)
    assert [finding.flaky for finding in report.findings] == [True] * entries
    assert report.state.unconfirmed.total() == 1 - entries
    assert len(list(settings.folder.glob("campaigns/*/unconfirmed/*.module"))) == 1 - entries


@pytest.mark.parametrize(
    ("plant", "failure"),
    [(faults.abort, "crash"), (faults.lasting_error, "crash"), (faults.hang, "hang")],
)
def test_a_lost_worker_is_replaced_and_its_module_is_the_finding(settings, plant, failure):
    settings = replace(settings, prepare=plant, ops=("subtract",), shrink_seconds=0)
    report = run_campaign(replace(settings, timeout=1 if failure == "hang" else 60), 1, None, 1)
    (finding,) = report.findings
    assert (finding.failure, report.modules, report.state.workers_lost) == (failure, 1, 1)
    assert "subtract" in Path(finding.file).read_text()
    assert "isolated=True" in finding.replay


def test_a_fault_of_the_harness_is_counted_and_does_not_stop_the_rest(settings):
    report = run_campaign(replace(settings, prepare=faults.broken_generator), 5, None, 1)
    assert (report.modules, report.verdicts["error"], report.findings) == (5, 1, [])
    (kept,) = settings.folder.glob("campaigns/*/errors/3.txt")
    assert "ZeroDivisionError" in kept.read_text()


def test_a_failure_whose_reduction_breaks_is_kept_whole(settings, monkeypatch):
    def reduce_failure(run, backend, verdict, seconds, policy):
        return 1 // 0 if seconds else run

    monkeypatch.setattr("hlocheck.difftest.findings.records.reduce_failure", reduce_failure)
    report = run_campaign(replace(settings, prepare=faults.complaints), 16, None)
    assert report.findings and not report.state.errors


def test_a_worker_that_cannot_start_ends_the_campaign(settings):
    with pytest.raises(ir.ExecutionError, match="a worker cannot start"):
        run_campaign(replace(settings, prepare=sys.exit), 5, None, 1)


def test_a_hung_worker_takes_its_children_with_it():
    worker = Worker()
    pids = worker.call(faults.start_a_child, (), 60)
    with pytest.raises(WorkerLostError, match="no answer"):
        worker.call(time.sleep, (60,), 0.1)
    assert eventually(lambda: not any(map(is_running, pids)))


def test_a_campaign_that_was_interrupted_ends_as_one_that_was_not(settings, tmp_path):
    modules = 2 * EPOCH + 32  # Far enough for the steering to matter.
    whole = run_campaign(replace(settings, folder=tmp_path / "whole"), modules, None)
    for stop in (40, EPOCH + 20, 2 * EPOCH):
        part = run_campaign(settings, modules, None, progress=stop_at(stop))
        assert part.interrupted and stop <= part.modules < modules
    rest = run_campaign(settings, modules, None)
    assert (rest.resumed, rest.interrupted, rest.modules) == (True, False, modules)
    assert rest.coverage == whole.coverage


def test_no_failure_is_lost_wherever_the_disk_fills(settings, tmp_path, monkeypatch):
    faults.complaints()
    replace_file, writes, room = os.replace, [], [float("inf")]

    def rename(*paths):
        writes.append(paths)
        if len(writes) > room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace_file(*paths)

    monkeypatch.setattr(os, "replace", rename)
    settings = replace(settings, shrink_seconds=0)
    for size in range(8, 64, 4):  # The fewest modules among which a cause repeats.
        writes.clear()
        trial = replace(settings, folder=tmp_path / f"whole{size}")
        expected, total = counts(run_campaign(trial, size, None)), len(writes)
        if sum(expected.values()) > len(expected):
            break
    assert sum(expected.values()) > len(expected) > 0
    for room[0] in range(total):
        writes.clear()
        attempt = replace(settings, folder=tmp_path / str(room[0]))
        with pytest.raises(ir.InputError, match="No space left"):
            run_campaign(attempt, size, None)
        room[0] = float("inf")
        report = run_campaign(attempt, size, None)
        assert (report.modules, counts(report)) == (size, expected)
        assert len(list(attempt.folder.glob("*.json"))) == len(expected)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_goes_on_after_a_signal(settings, how):
    words = ["fuzz", "-b", "ref", "--ops", ",".join(OPS), "--types", ",".join(TYPES), "--json"]
    words += ["--max-elements", "64", "--out", str(settings.folder)]
    process = faults.start_hlocheck("two_wrong_ops", *words, "-n", "100000", "-j", "1")
    try:
        assert eventually(lambda: any(settings.folder.glob("*.json")))
        workers = faults.children_of(process.pid)
        process.send_signal(how)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert how == signal.SIGKILL or json.loads(output)["interrupted"]
    assert workers and eventually(lambda: not any(map(is_running, workers)))
    before = open_campaign(settings.folder)
    modules = before.modules + 48
    process = faults.start_hlocheck("two_wrong_ops", *words, "-n", str(modules), "-j", "1")
    after = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, after["resumed"], after["modules"]) == (1, True, modules)
    assert after["seed"] == before.state.settings["seed"]
    failures = after["modules"] - after["passed"] - after["inconclusive"]
    assert sum(finding["count"] for finding in after["findings"]) == failures
    assert set(map(short, before.known)) <= set(counts(open_campaign(settings.folder)))


def test_resume_extends_a_finished_campaign_with_its_own_settings(settings):
    run_campaign(replace(settings, mute=("crash*",)), 4, None)
    status, report = hlocheck(
        "fuzz", "--resume", "-n", 9, "-j1", "--out", settings.folder, "--json"
    )
    assert (status, report["modules"], report["backend"], report["resumed"]) == (0, 9, "ref", True)
    assert open_campaign(settings.folder).state.handling["mute"] == ["crash*"]
    status, text = hlocheck("fuzz", "--resume", "--seed", 5, "--out", settings.folder)
    assert (status, "other seed" in text) == (2, True)


def test_a_campaign_cannot_run_twice_at_once(settings):
    with Journal(settings).locked(), pytest.raises(ir.InputError, match="another process"):
        run_campaign(settings, 1, None)


def test_a_state_of_a_newer_format_is_named_and_left_alone(settings):
    state, text = Journal(settings).path / "state.json", '{"version": 99}'
    state.parent.mkdir(parents=True)
    state.write_text(text)
    with pytest.raises(ir.InputError, match="format version 99") as caught:
        run_campaign(settings, 1, None)
    assert (str(state) in str(caught.value), state.read_text()) == (True, text)


def test_a_flat_folder_of_the_first_findings_opens_wherever_it_is_moved(settings, tmp_path):
    module = ir.parse("x = f32[2] parameter(0)\ny = subtract(x, x)")
    for name in ("wrong-result-0", "wrong-result-1"):
        path = tmp_path / "old" / f"{name}.hlo"
        save_case(path, Case(module, [[np.ones(2, "f")]], [[np.zeros(2, "f")]]))
        stored = {"version": 1, "failure": "wrong result", "opcodes": ["subtract"]}
        stored |= {"instructions": 2, "culprit": "y", "message": "fail", "file": str(path)}
        stored["replay"] = f"hlocheck diff {path} --inputs x.npz --backend ref"
        path.with_suffix(".json").write_text(json.dumps(stored))
    shutil.move(tmp_path / "old", settings.folder)
    files = {path: path.read_bytes() for path in settings.folder.iterdir()}
    status, report = hlocheck("report", settings.folder, "--json")
    ((count, replay),) = [(finding["count"], finding["replay"]) for finding in report["findings"]]
    assert (status, count, hlocheck(*shlex.split(replay)[1:])[0]) == (1, 2, 0)
    assert run_campaign(settings, 4, None).findings == []
    assert files == {path: path.read_bytes() for path in files}
