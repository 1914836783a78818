"""With default settings, a campaign loses nothing, leaks nothing, and claims no false success."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from hlocheck import difftest, ir, ref
from hlocheck.difftest.campaign import Settings, coordinator, open_campaign, run_campaign
from hlocheck.difftest.cli import main
from hlocheck.difftest.process.supervisor import WorkerLostError, death
from tests.difftest.findings.test_grouping import unary

RELEASE = Path(__file__).parents[2] / "released" / "0970893" / "finished"
NEGATE = "x = f32[2] parameter(0)\ny = f32[2] negate(x)\n"
PLANTED = f"{__name__}:Planted"


class Planted:
    """Takes cosine for sine. It can also crash at a line on an opcode, or refuse most modules."""

    name, device, profile = PLANTED, "NumPy", difftest.Profile()
    traits = difftest.Traits(compiles=False, is_native=False, refusals_are_findings=False)

    def __init__(self, crashes_on="", line=0, most=1000):
        self.opcode, self.line, self.most = crashes_on, line, most

    def require_available(self):
        pass

    def run(self, module, device_args):
        text = str(module)
        if len(module.entry.instructions) > self.most:
            raise ir.UnsupportedError("out of memory")
        if self.opcode and f" {self.opcode}(" in text:
            raise RuntimeError(f"emitter.cc:{self.line} Check failed: ok")
        return ref.run_replicated(ir.parse(text.replace(" cosine(", " sine(")), device_args)


def hlocheck(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def settings(folder, *ops, mute=(), **options):
    small = {"types": ("f32",), "max_elements": 4, "shrink_seconds": 5}
    return Settings(PLANTED, ops=ops, options=options, folder=folder, mute=mute, **small)


def campaign(folder, *ops, modules=4, **options):
    return run_campaign(settings(folder, *ops, **options), modules, None)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def all_text(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_users_own_files_stay_as_they_are_whatever_their_names(tmp_path):
    files = {
        "model-2026123109.hlo": NEGATE,
        "model-2026123109.json": "{}",
        "model-2026123109.md": "my notes",
        "crash-1767173339.hlo": "not a module",
        "train-1767173339.json": '{"version": 7, "backend": "tpu", "replay": true}',
        "train-1767173339.py": "print(1)",
        "repeats/run-0123456789.json": "[",
        "report.html": "mine",
        "baseline.json": '{"loss": 1}',
        "campaigns/spring/state.json": "{}",
        "campaigns/2026-20261231/state.json": "{}",
        "damaged/notes.txt": "the third crate",
    }
    write(tmp_path, files)
    (finding,) = campaign(tmp_path, "cosine").findings
    Path(finding.file).with_suffix(".json").write_text("")
    status, report = hlocheck("report", tmp_path, "--baseline", "ref")
    assert {name: (tmp_path / name).read_text() for name in files} == files
    assert (status, [x["regression"] for x in report["findings"]]) == (1, [True])
    assert len(report["warnings"]) == 1 and finding.name in report["warnings"][0]
    assert sorted(x.name for x in tmp_path.glob("*.html")) == ["report-2.html", "report.html"]
    assert report["report"] == str(tmp_path / "report-2.html")


def test_a_bug_report_is_updated_until_the_user_edits_it(tmp_path):
    (finding,) = campaign(tmp_path, "cosine").findings
    path = Path(finding.file).with_suffix(".md")
    hlocheck("report", tmp_path, "--baseline", "ref")
    assert "Regression" in path.read_text("utf-8")
    path.write_bytes(edited := b"Seen in production too.\n" + path.read_bytes())
    hlocheck("report", tmp_path, "--baseline", PLANTED)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_mutes_are_read_in_any_usual_encoding(tmp_path, encoding):
    folder = shutil.copytree(RELEASE, tmp_path / "out")
    title = "wrong result: dynamic-slice (f32; large; 2× dynamic-slice; in algsimp)"
    (folder / "muted.txt").write_bytes(f"# Gemeldet von Jürgen\r\n{title}\r\n".encode(encoding))
    assert [cause.title for cause in open_campaign(folder).muted] == [title]


def test_a_campaign_that_was_mostly_refused_is_no_success(tmp_path):
    report = campaign(tmp_path, "add", modules=32, most=4)
    assert 0 < report.verdicts["pass"] < 16
    assert hlocheck("report", tmp_path)[0] == 3


def test_a_campaign_that_was_stopped_is_no_success_until_it_is_finished(tmp_path):
    def stop(report):
        if report.modules:
            raise KeyboardInterrupt

    assert run_campaign(settings(tmp_path, "add"), 32, None, progress=stop).verdicts["pass"] == 16
    assert hlocheck("report", tmp_path)[0] == 3
    campaign(tmp_path, "add", modules=32)
    assert hlocheck("report", tmp_path)[0] == 0


@pytest.mark.parametrize("dies", ["backend", "worker"])
def test_a_crash_that_does_not_come_back_is_no_success(tmp_path, monkeypatch, dies):
    chances, run, check = [1], Planted.run, coordinator.check_batch

    def once(function):
        def call(*args):
            if chances:
                raise WorkerLostError("crash", f"it died {chances.pop()} time")
            return function(*args)

        return call

    if dies == "backend":
        monkeypatch.setattr(Planted, "run", once(run))
    else:
        monkeypatch.setattr(coordinator, "check_batch", once(check))
        monkeypatch.setattr(coordinator._Coordinator, "isolation", {})
    assert campaign(tmp_path, "add").state.unconfirmed == {"crash": 1}
    assert b"it died" in all_text(next(tmp_path.glob("campaigns/*/unconfirmed")))
    assert hlocheck("report", tmp_path)[0] == 3
    assert not campaign(tmp_path, "abs").doubts()
    assert hlocheck("report", tmp_path)[0] == 3


def test_a_report_has_the_open_findings_of_earlier_campaigns(tmp_path):
    (cause,) = campaign(tmp_path, "cosine").causes
    assert not campaign(tmp_path, "add").causes
    status, report = hlocheck("report", tmp_path)
    assert (status, [x["count"] for x in report["findings"]]) == (1, [cause.count])
    assert hlocheck("report", tmp_path, "--mute", cause.title)[0] == 0


@pytest.fixture(scope="module")
def old_crash(tmp_path_factory):
    (cause,) = campaign(tmp_path_factory.mktemp("old"), "abs", crashes_on="abs", line=120).causes
    return cause


@pytest.mark.parametrize("by", ["title", "file", "folder"])
@pytest.mark.parametrize(("opcode", "line"), [("abs", 120), ("abs", 977), ("tanh", 120)])
def test_a_mute_covers_a_crash_only_in_the_same_op_and_line(tmp_path, old_crash, by, opcode, line):
    file = old_crash.finding.file
    mute = {"title": old_crash.title, "file": file, "folder": str(Path(file).parent)}[by]
    report = campaign(tmp_path, opcode, mute=(mute,), crashes_on=opcode, line=line)
    is_old = (opcode, line) == ("abs", 120)
    assert (len(report.muted), len(report.causes)) == (is_old, not is_old)
    assert any(f" {opcode}(" in path.read_text() for path in tmp_path.rglob("*.hlo"))


def test_a_mute_that_comes_later_spares_the_crash_in_another_op(tmp_path):
    (first,) = campaign(tmp_path, "abs", crashes_on="abs", line=1).causes
    same_options = replace(settings(tmp_path, "tanh", crashes_on="tanh", line=1), seed=1)
    assert [len(cause.examples) for cause in run_campaign(same_options, 4, None).causes] == [2]
    status, report = hlocheck("report", tmp_path, "--mute", first.finding.name)
    assert (status, [x["opcodes"] for x in report["findings"]]) == (1, [["tanh"]])


def test_a_stored_mute_without_line_numbers_still_applies(old_crash):
    folder = Path(old_crash.finding.file).parent
    assert old_crash.title.endswith("emitter.cc:120 Check failed: ok (abs; f32)")
    assert open_campaign(folder, [old_crash.title.replace(":120", ":N")]).muted


def test_an_example_is_kept_of_a_wrong_result_that_a_mute_absorbs(tmp_path):
    campaign(tmp_path / "old", "cosine")
    report = campaign(tmp_path / "new", "cosine", mute=(str(tmp_path / "old"),))
    assert (len(report.muted), report.causes) == (1, [])
    assert b" cosine(" in next((tmp_path / "new").glob("*.hlo")).read_bytes()


@pytest.mark.parametrize("status", [-8, -6, -11, 1])
def test_a_silent_death_is_not_titled_by_what_was_logged_before(status):
    noise = "cuda_plugin_extension is not found."
    error = death(status, f"{noise}\n")
    title = unary("abs", "f32", "crash", error.message).signature.title
    assert title.startswith("crash: abs (f32; ") and noise in error.message
    said = death(status, f"{noise}\nF1231 10:00:00.1 77 emitter.cc:12] Check failed: x\n{noise}")
    assert "emitter.cc:12] Check" in unary("abs", "f32", "crash", said.message).signature.title


def test_nor_is_a_stored_one():
    said = "the process died (SIGFPE): cuda_plugin_extension is not found."
    assert unary("abs", "f32", "crash", said).signature.title == "crash: abs (f32; SIGFPE)"


WITH_PATHS = """HloModule m

FileNames
1 "/home/someone/secret project/model.py"
2 "C:\\\\Users\\\\secret\\\\layers.py"

FunctionNames
1 "f"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=1 end_column=2}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

ENTRY e {
  x = f32[2] parameter(0), metadata={op_name="loc /home/secret/x.py" source_file="secret/m.py"}
  y = f32[2] cosine(x), metadata={op_name="jit(f)/cos" stack_frame_id=1}
}
"""


@pytest.mark.parametrize(
    "words",
    [
        ["reduce", "-b", PLANTED],
        ["reduce", "-b", PLANTED, "--time", "0.001"],
        ["reduce", "--test", """sh -c '! grep -q cosine "$0"'""", "--time", "2"],
        ["diff", "-b", PLANTED],
        ["fuzz", "-b", PLANTED, "-n", "3", "--seed", "1", "--mutate"],
    ],
)
def test_only_file_names_of_source_paths_are_saved(tmp_path, monkeypatch, words):
    from hlocheck.difftest.cli import fuzz

    monkeypatch.setattr(fuzz, "run_campaign", lambda s, n, *_: run_campaign(s, n, None))
    write(tmp_path, {"secret/m.hlo": WITH_PATHS})
    hlocheck(*words, tmp_path / "secret/m.hlo", "--out", tmp_path / "out")
    saved = all_text(tmp_path / "out")
    assert b"HloModule" in saved and b"secret" not in saved
    if words[1] == "-b":
        assert b"model.py" in saved and b"jit(f)/cos" in saved
