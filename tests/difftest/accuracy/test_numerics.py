"""`numerics` on modules, from the command line and as a page."""

import json
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from support import hlo, normal

from hlocheck import difftest, ir
from hlocheck.difftest.cli import main

CANCELLING = """x = f32[256] parameter(0)
big = f32[256] broadcast(f32[] constant(1e6))
total = f32[256] add(x, big)
back = f32[256] subtract(total, big)
y = f32[256] tanh(back)"""


def hlocheck(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.stdout


def test_the_first_nan_has_its_trip_and_its_operands():
    module = """
    body {
      x = f32[] parameter(0)
      root = f32[] sqrt(x)
      next = f32[] subtract(root, f32[] constant(3))
    }
    going { x = f32[] parameter(0)  c = pred[] compare(x, x), direction=EQ }
    ENTRY main { x = f32[] parameter(0)  loop = f32[] while(x), condition=going, body=body }"""
    first = difftest.numerics(module, np.float32(49)).first_nonfinite
    assert (first.instruction, first.trips) == ("root", (("loop", 2),))
    assert list(map(float, first.operands)) == [-1] and first.outputs == ("result",)


def test_a_nan_on_another_device_is_followed_through_a_collective(tmp_path):
    module = hlo(
        "x = f32[2] parameter(0)\nl = f32[2] log(x)\n"
        "y = f32[2] all-reduce(l), replica_groups={}, to_apply={add f32}",
        "replica_count=2",
    )
    (path := tmp_path / "m.hlo").write_text(str(module))
    np.savez(tmp_path / "m.npz", arg0=np.float32([[1, 2], [1, -2]]), devices=2)
    _, output = hlocheck("numerics", path, "--inputs", tmp_path / "m.npz", "--json")
    first = json.loads(output)["first_nonfinite"]
    assert (first["instruction"], first["device"], first["index"]) == ("l", 1, [1])


@pytest.mark.parametrize("backend", [None, "gpu"])
def test_advice_is_measured(backend):
    found = difftest.numerics(CANCELLING, normal(256), backend=backend)
    assert (found.losses[0].instruction, found.losses[0].kind) == ("back", "cancellation")
    assert sum(x.share for x in found.losses) == pytest.approx(1, abs=0.01)
    assert "total" in [x.instruction for x in found.advice.keep]
    assert found.advice.before > 1e-3 and found.advice.after < 1e-6


def test_little_room_changes_no_answer():
    lines = [f"v{n + 1} = f32[256] sine(v{n})" for n in range(60)]
    text = "\n".join([CANCELLING.replace("y =", "v0 ="), *lines])
    with ir.limits(max_array_bytes=1 << 17):
        found = difftest.numerics(text, normal(256))
    assert found.losses[0].instruction in ("total", "back") and found.losses[0].share > 0.9


def test_a_healthy_module_gets_no_advice(tmp_path):
    (path := tmp_path / "m.hlo").write_text("x = f32[8] parameter(0)\ny = f32[8] tanh(x)")
    status, output = hlocheck("numerics", path)
    assert status == 0 and "no NaN or infinity" in output and "under the target" in output
    assert hlocheck("numerics", path, "-O", "a=b")[0] == 2


def tags_of(page):
    parser, tags = HTMLParser(), {}
    parser.handle_starttag = lambda name, attributes: tags.update({name: dict(attributes)})
    parser.feed(page)
    return tags


def test_text_from_a_module_stays_text_in_the_page(tmp_path):
    (secret := tmp_path / "notes.txt").write_text("not for the page\n")
    text = CANCELLING.replace(
        "add(x, big)", f'add(x, big), metadata={{source_file="{secret}" source_line=1}}'
    ).replace(
        "subtract(total, big)",
        'subtract(total, big), metadata={source_file="\\"><img src=x>.py" source_line=1}',
    )
    (path := tmp_path / "m.hlo").write_text(text)
    assert hlocheck("numerics", path, "--html", tmp_path / "m.html")[0] == 0
    framed = tags_of(difftest.numerics(text)._repr_html_())
    assert list(framed) == ["iframe"]
    for page in (tmp_path / "m.html").read_text("utf-8"), framed["iframe"]["srcdoc"]:
        assert "table" in tags_of(page) and "img" not in tags_of(page)
        assert "img src=x" in page and "not for the page" not in page


def test_a_failing_diff_writes_the_page(tmp_path):
    (before := tmp_path / "a.hlo").write_text("x = f32[8] parameter(0)\ny = f32[8] add(x, x)")
    (after := tmp_path / "b.hlo").write_text("x = f32[8] parameter(0)\ny = f32[8] multiply(x, x)")
    page = tmp_path / "page.html"
    assert hlocheck("diff", before, "-b", "ref", "--html", page)[0] == 0 and not page.exists()
    assert hlocheck("diff", after, "--against", before, "-b", "ref", "--html", page)[0] == 1
    assert "<svg" in page.read_text("utf-8")


def test_the_page_quotes_a_modules_source_only_from_a_named_folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (secret := tmp_path / "settings.py").write_text("token = 'kept back'\n")
    (folder / "model.py").write_text("back = total - big\n")
    (folder / "link.py").symlink_to(secret)

    def page(file, *options):
        place = f'subtract(total, big), metadata={{source_file="{file}" source_line=1}}'
        (path := tmp_path / "m.hlo").write_text(CANCELLING.replace("subtract(total, big)", place))
        assert hlocheck("numerics", path, "--html", tmp_path / "m.html", *options)[0] == 0
        return (tmp_path / "m.html").read_text("utf-8")

    assert "total - big" not in page(folder / "model.py")
    quoting = page(folder / "model.py", "--source-folder", folder)
    assert "total - big" in quoting and str(tmp_path) not in quoting
    for outside in (secret, folder / "link.py", folder / ".." / "settings.py"):
        assert "kept back" not in page(outside, "--source-folder", folder)


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_it_keeps_to_the_limit_on_memory_or_refuses(element):
    shape = f"{element}[{1 << 17}]"
    lines = [f"v0 = {shape} parameter(0)"]
    lines += [f"v{n + 1} = {shape} multiply(v{n}, v0)" for n in range(12)]
    module = ir.parse("\n".join([*lines, f"y = {shape} log(v12)"]))
    x = normal(1 << 17).astype(module.entry.root.shape.type.dtype)
    with ir.limits(max_array_bytes=8 << 20), pytest.raises(ir.LimitError, match="in f64"):
        difftest.numerics(module, x)
    tracemalloc.start()
    try:
        with ir.limits(max_array_bytes=24 << 20):
            assert "NaN" in str(difftest.numerics(module, x))
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()
