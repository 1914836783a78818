"""The HTML report, in a real browser."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hlocheck import ir
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.campaign import Settings, open_campaign, run_campaign
from hlocheck.difftest.campaign.page import write_report
from hlocheck.difftest.findings.pictures import picture_of
from hlocheck.difftest.findings.records import investigate, save_finding, verdict_of
from hlocheck.difftest.transform.runs import Run

MARKUP = "</pre><script>document.title='ran'</script><img src=x onerror=alert(1)>&amp;"
MODULE = f"""
x = f32[6,8] parameter(0), metadata={{op_name="{MARKUP}"}}
y = f32[6,8] parameter(1)
sum = add(x, y)
twice = multiply(sum, sum)
r = subtract(twice, x)
"""
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A short campaign, beside a finding whose last two columns are wrong."""
    folder, run = tmp_path_factory.mktemp("campaign"), ReferenceBackend.run
    run_campaign(Settings("ref", ops=("add", "reduce"), types=("f32",), folder=folder), 16, None)
    failing = Run(ir.parse(MODULE), [[np.ones((6, 8), "f")] * 2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ReferenceBackend,
            "run",
            lambda self, module, args: [
                x + (np.arange(8) > 5) if np.shape(x) == (6, 8) and module is failing.module else x
                for x in run(self, module, args)
            ],
        )
        evidence = investigate(failing, "ref", verdict_of(failing, "ref"), seconds=0)
    finding = replace(evidence.finding, culprit="twice", passes=[MARKUP], message=MARKUP)
    save_finding(replace(evidence, finding=finding), folder)
    write_report(open_campaign(folder), folder / "report.html")
    return folder


@pytest.fixture(scope="module")
def page(folder):
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=path, args=[*_OFFLINE, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, events = browser.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((folder / "report.html").as_uri())
        assert events == [page.url]
        yield page
        browser.close()


def test_text_stays_text(page):
    assert page.locator("script, img").count() == 0
    assert page.title().startswith("hlocheck")
    message, module = page.locator("article pre").all_inner_texts()
    assert (message, MARKUP in module) == (MARKUP, True)


def test_the_graph_has_every_instruction_and_edge_and_no_overlap(page):
    boxes = [node.bounding_box() for node in page.locator("article g rect").all()]
    assert (len(boxes), page.locator("article .edge").count()) == (5, 6)
    for a, b in itertools.combinations(boxes, 2):
        left, right = sorted((a, b), key=lambda box: box["x"])
        assert a["y"] != b["y"] or left["x"] + left["width"] < right["x"]
    assert page.locator(".culprit .opcode").text_content() == "multiply"


def test_the_picture_shows_the_wrong_columns(page):
    picture = page.locator(".elements svg").first
    frame, cells = picture.bounding_box(), picture.locator(".wrong").all()
    starts = [(cell.bounding_box()["x"] - frame["x"]) / frame["width"] for cell in cells]
    assert starts == [pytest.approx(6 / 8)] * 6


def test_coverage_and_progress_are_the_campaigns(page, folder):
    count = open_campaign(folder).coverage["opcode_types", "add f32"]
    assert page.get_by_title("add f32:").inner_text() == str(count) != "0"
    assert page.locator("polyline.series").count() == 4


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_no_part_of_the_graph_is_cut_off_on_a_narrow_page(page):
    page.set_viewport_size({"width": 240, "height": 800})
    frame = page.locator("article figure").first.bounding_box()
    for box in (node.bounding_box() for node in page.locator("article g rect").all()):
        assert frame["x"] <= box["x"] < box["x"] + box["width"] <= frame["x"] + frame["width"] < 240


@pytest.mark.parametrize("shape", [(), (5,), (100_001,), (1, 300, 1), (3, 70, 200)])
def test_one_wrong_element_shows_at_any_size(shape):
    wrong = np.zeros(shape, bool)
    wrong.flat[-1] = True
    rows = picture_of("result", wrong)["rows"]
    assert len(rows) <= 48 and len(rows[0]) <= 64
    assert "".join(rows).rstrip().lstrip(".") in ("+", "#")
