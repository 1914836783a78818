"""What a folder of findings says, and what becomes of it when its files are damaged."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from hlocheck import corpus, ir
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.campaign import open_campaign
from hlocheck.difftest.cli import main
from hlocheck.difftest.findings.baseline import BaselineComparison
from hlocheck.difftest.findings.causes import grouped
from hlocheck.difftest.findings.known import known_faults, measured, recognised
from hlocheck.difftest.findings.markdown import write_lone_bug_report
from hlocheck.difftest.findings.records import Evidence, Finding, save_finding
from tests.difftest.findings.test_grouping import found, unary

RELEASE = Path(__file__).parents[2] / "released" / "65ec157"
POWER = "wrong-result-96cb855be0"


def hlocheck(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout or "null"), result.stderr


def names(report, key="findings"):
    return [finding["name"] for finding in report[key]]


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(RELEASE / "finished", tmp_path / "finished")


class Negating(ReferenceBackend):
    """Takes these opcodes for `negate`."""

    name = f"{__name__}:Negating"

    def __init__(self, ops="abs,floor"):
        super().__init__()
        self.ops = ops.split(",")

    def run(self, module, device_args):
        text = str(module)
        for opcode in self.ops:
            text = text.replace(f" {opcode}(", " negate(")
        return super().run(ir.parse(text), device_args)


SMALL = ["--types", "f32", "--max-elements", 4]
FUZZ = ["fuzz", "-b", Negating.name, "--ops", "abs,floor", *SMALL]


@pytest.fixture
def fuzz(monkeypatch):
    """Runs `hlocheck fuzz` in this process."""
    from hlocheck.difftest.cli import fuzz as command

    run = command.run_campaign
    monkeypatch.setattr(command, "run_campaign", lambda s, n, t, _, *rest: run(s, n, t, 0, *rest))
    return hlocheck


def test_silent_faults_in_common_types_come_first():
    expected = [
        unary("abs", "bf16"),
        unary("sign", "f64", also_fails_as=["s32"]),
        unary("tanh", "f32", "crash", "the process died (SIGSEGV)"),
        unary("negate", nature="sign of zero"),
        unary("floor", "f64"),
        unary("ceil", "f6e2m3fn"),
        unary("sine", "f32", "unsupported", "no sine"),
    ]
    causes = sorted(grouped(expected[::-1]), key=lambda cause: cause.rank)
    assert [cause.examples for cause in causes] == [[example] for example in expected]


def test_titles_say_what_differs_and_are_never_the_same(finished):
    titles = [cause.title for cause in open_campaign(finished).causes]
    assert {"wrong result: power (u64)", "wrong result: power (c64)"} < set(titles)
    assert unary("sign", passes=["algsimp"]).signature.title.endswith("sign (f32; in algsimp)")
    twins = [found("x = f32[2] parameter(0); y = abs(x)", said=b, backend=b) for b in "ab"]
    assert len({cause.title for cause in grouped(twins)}) == 2


def test_a_bug_report_holds_the_case_and_its_text_stays_text(tmp_path):
    evil = "``` <img src=x> [a](b) @everyone"
    module = ir.parse(f'x = f32[2] parameter(0), metadata={{op_name="{evil}"}}\ny = abs(x)')
    finding = Finding("crash", ["abs"], 2, None, f"```\n{evil}", "a.hlo", "", diagnostic=evil)
    case = corpus.Case(module, [[np.float32([0.1, -2])]])
    saved = save_finding(Evidence(replace(finding, passes=[evil]), case, "print(1)\n"), tmp_path)
    tokens = MarkdownIt().parse(write_lone_bug_report(saved).read_text("utf-8"))
    assert [token.content.strip() for token in tokens if token.type == "fence"] == [
        finding.message,
        str(module).strip(),
        "%x = [0.1, -2.0]",
        "print(1)",
        "hlocheck diff a.hlo --inputs a.npz --backend gpu",
    ]
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline.isdisjoint({"html_inline", "link_open"})


def test_a_baseline_tells_regressions_from_old_faults(tmp_path, fuzz):
    words = ["fuzz", "-b", Negating.name, *SMALL, "-n", 3, "--seed", 1, "--out", tmp_path]
    for opcode, is_regression in [("abs", False), ("floor", True)]:
        _, report, _ = fuzz(*words, "--ops", opcode, "--baseline", f"{Negating.name} ops=abs")
        (finding,) = report["findings"]
        text = Path(finding["file"]).with_suffix(".md").read_text("utf-8")
        assert finding["regression"] == ("**Regression:**" in text) == is_regression
    assert [c.finding.opcodes for c in open_campaign(tmp_path).known] == [["floor"], ["abs"]]
    hlocheck("report", tmp_path, "--baseline", "ref")
    assert [cause.is_regression for cause in open_campaign(tmp_path).known] == [True, True]
    status, _, error = fuzz(*words, "--baseline", "xal")
    assert (status, "unknown backend" in error) == (2, True)


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_record_is_set_aside_and_rebuilt(finished, share):
    before, record = names(hlocheck("report", finished)[1]), finished / f"{POWER}.json"
    cut(record, share)
    remains = record.read_bytes()
    for _ in range(2):
        status, report, error = hlocheck("report", finished)
        (finding,) = (finding for finding in report["findings"] if finding["name"] == POWER)
        assert (status, sorted(names(report)), finding["count"]) == (1, sorted(before), 2)
        assert (finding["backend"], f"{POWER}.json was damaged" in error) == ("xla", True)
    assert (finished / "damaged" / f"{POWER}.json.bad").read_bytes() == remains


def test_a_finding_without_its_module_is_counted_as_lost(finished):
    cut(finished / f"{POWER}.hlo", 0.5)
    cut(finished / "crash-4692f97502.npz", 0.5)
    status, report, error = hlocheck("report", finished, "--mute", "*")
    assert (status, report["lost"], len(report["muted"])) == (3, 2, 10)
    assert f"{POWER}.hlo was damaged" in error and "crash-4692f97502.npz was damaged" in error


@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_damaged_state_does_not_stop_a_campaign(tmp_path, fuzz, share):
    _, first, _ = fuzz(*FUZZ, "-n", 4, "--seed", 1, "--reduce-time", 0, "--out", tmp_path)
    cut(next(tmp_path.glob("campaigns/*/state.json")), share)
    status, report, error = hlocheck("report", tmp_path)
    assert (status, sorted(names(report))) == (1, sorted(names(first)))
    assert "state.json was damaged" in error
    _, report, _ = fuzz("fuzz", "--resume", "-n", 6, "--out", tmp_path)
    assert (report["modules"], report["seed"], report["backend"]) == (6, 1, Negating.name)


def test_a_released_campaign_keeps_its_tallies_when_its_state_is_cut_off(finished):
    before = hlocheck("report", finished)[1]
    cut(next(finished.glob("campaigns/*/state.json")), 0.5)
    after = hlocheck("report", finished)[1]
    assert (after["modules"], after["findings"]) == (400, before["findings"])


@pytest.fixture
def killed(tmp_path, fuzz, monkeypatch):
    """Failures are on disk, and the state is still that of the start."""
    from hlocheck.difftest.campaign.coordinator import _Coordinator

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_Coordinator, "triaging", lambda *_: 1 // 0)
        fuzz(*FUZZ, "-n", 4, "--seed", 1, "--reduce-time", 0, "--out", tmp_path)
    return sorted(tmp_path.glob("campaigns/*/pending/*.json"))


def test_failures_that_await_triage_are_no_pass(tmp_path, killed):
    status, report, _ = hlocheck("report", tmp_path)
    assert (status, report["pending"]) == (3, len(killed)) and killed


@pytest.mark.parametrize(("suffix", "share"), [(".json", 0), (".json", 0.99), (".npz", 0.5)])
def test_a_damaged_failure_is_still_triaged(tmp_path, fuzz, killed, suffix, share):
    cut(killed[0].with_suffix(suffix), share)
    _, report, error = fuzz("fuzz", "--resume", "--out", tmp_path)
    assert (report["modules"], report["pending"], "was damaged" in error) == (4, 0, True)
    assert sum(finding["count"] for finding in report["findings"]) == len(killed)


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        (POWER, "utf-8-sig"),
        (f"{POWER}  # Reported.", "utf-16"),
        (f"{POWER}.hlo", "utf-8"),
        (f"./{POWER}.json", "utf-8"),
        ("wrong result: power (u64)\t# Its title.", "utf-8"),
    ],
)
def test_a_list_of_mutes_as_people_write_it(finished, line, encoding):
    (finished / "muted.txt").write_bytes(f"{line}\r\n\r\nwrong result: pwoer\r\n".encode(encoding))
    _, report, error = hlocheck("report", finished)
    assert names(report, "muted") == [POWER]
    assert error == f"warning: {finished}/muted.txt:3: 'wrong result: pwoer' matches no finding\n"


def test_the_corpus_on_several_backends_makes_one_table(tmp_path):
    for name, opcode, value in [("a<b>", "abs", 2), ("c", "ceil", 2), ("d", "floor", 2)]:
        module = ir.parse(f"x = f16[] parameter(0)\ny = {opcode}(x)")
        case = corpus.Case(module, [[np.float16(2)]], [[np.float16(value)]])
        corpus.save_case(tmp_path / "cases" / f"{name}.hlo", case)
    (tmp_path / "known").write_text(f"\ufeff{Negating.name}: d # Reported.\n", "utf-8")
    words = ["-b", "ref", "-b", Negating.name, "--expected-failures", tmp_path / "known"]
    status, report, _ = hlocheck(
        "corpus", tmp_path / "cases", *words, "--html", tmp_path / "t.html"
    )
    counts = [each["counts"] for each in report["backends"]]
    assert (status, counts) == (1, [{"pass": 3}, {"pass": 1, "fail": 1, "expected-fail": 1}])
    page = (tmp_path / "t.html").read_text("utf-8")
    cells = re.findall(r'<td class="(\w+)">', page)
    assert cells == ["passes", "fails", "passes", "passes", "passes", "fails"]
    assert "<code" in page and "a<b></code>" not in page and "a&lt;b&gt;</code>" in page


OLD, NEW = "jaxlib 0.10.2, CPU", "jaxlib 0.12.2, CPU"
POWER_OF = "x = {0}[3] parameter(0); n = {0}[3] parameter(1); y = power(x, n)"
REDUCED = (
    "x = f32[999] parameter(0); i = f32[] parameter(1); y = reduce(x, i), dimensions={{0}}, "
    "to_apply={{ a = f32[] parameter(0); b = f32[] parameter(1); c = {}(a, b) }}"
)
SQUARE = "x = s8[5] parameter(0); y = multiply(x, x); z = abs(y)"


@pytest.mark.parametrize(
    ("text", "facts", "case"),
    [
        (POWER_OF.format("u32"), {"device": NEW}, "power_with"),
        (POWER_OF.format("s32"), {"device": "jaxlib 0.13.0, CPU"}, "power_with"),
        (POWER_OF.format("f32"), {"device": NEW}, None),
        (POWER_OF.format("s32"), {"device": "jaxlib 0.12.2, NVIDIA H100"}, None),
        (SQUARE, {"device": OLD, "passes": ["algsimp"]}, "abs_of_square"),
        (SQUARE.replace("s8", "s32"), {"device": OLD, "passes": ["algsimp"]}, "abs_of_square"),
        (
            "c = s32[] constant(0); y = remainder(c, c)",
            {"device": OLD, "failure": "crash", "signal": "SIGFPE"},
            "remainder_by",
        ),
        (SQUARE, {"device": OLD, "passes": ["fusion"]}, None),
        (SQUARE, {"device": NEW, "passes": ["algsimp"]}, None),
        (REDUCED.format("minimum"), {"device": OLD}, "large_maximum"),
        (REDUCED.format("add"), {"device": OLD}, None),
        ("c = f32[2] constant({-0, 1}); y = sign(c)", {"device": NEW}, "folded_sign"),
        ("x = f32[] parameter(0); y = sign(x)", {"device": NEW}, None),
    ],
)
def test_a_fault_of_the_corpus_is_known_on_the_versions_that_have_it(text, facts, case):
    known = found(text, **facts).known
    assert (case in known.case and OLD in known.fails_on) if case else known is None


def test_a_regression_is_no_fault_that_the_baseline_has_too():
    (cause,) = grouped([found(POWER_OF.format("s32"), device=NEW)])
    for verdict, is_known in [("wrong result", True), ("pass", False)]:
        cause.comparison = BaselineComparison("xla", OLD, {cause.finding.name: verdict})
        assert bool(cause.known) == is_known


@pytest.mark.parametrize("backend", ["xla", "xla-gpu", "iree"])
def test_every_case_that_was_found_in_a_backend_is_in_the_table(backend):
    cases, listed = set(corpus.find_cases()), {row["case"] for row in measured(backend)}
    missing = {name for name in cases if name.startswith(f"{backend}/")} - listed
    assert not missing | (listed - cases), f"run tools/known_faults.py {backend} {backend}"


def test_every_known_fault_is_recognised():
    for fault in (*known_faults("xla"), *known_faults("xla-gpu"), *known_faults("iree")):
        for signature, device in zip(fault.signatures, fault.fails_on, strict=True):
            assert recognised(signature, device, fault.flags), fault.case


def test_a_fault_that_needs_a_flag_buries_no_finding_without_it():
    fault = next(x for x in known_faults("xla-gpu") if x.case.endswith("multiplies_in_f16"))
    assert (
        recognised(fault.signatures[0], fault.fails_on[0], ["xla_gpu_deterministic_ops"]) is fault
    )
    assert recognised(fault.signatures[0], fault.fails_on[0]) is None
