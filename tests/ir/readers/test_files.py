"""Modules and inputs in the forms that people have them."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner
from support import bundled, hlo

from hlocheck import corpus, ir
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.cli import main

CLEAN = str(bundled("optimized/softmax").module)
FIRST = "HloModule first\nENTRY e {\n  x = s32[] constant(1)\n}\n"
SECOND = FIRST.replace("first", "second").replace("1", "2")
REPORT = "It's \"wrong:\n```sh\npython x.py --n=f(3)\n```\nHere:\n```hlo\n{}```\nand\n~~~\nTraceback\n~~~\n"


def hlocheck(*words, stdin=None):
    result = CliRunner().invoke(main, list(map(str, words)), stdin, catch_exceptions=False)
    return result.exit_code, result.output


def spaced(text, space):
    parts = text.split('"')
    parts[::2] = [part.replace(" ", space) for part in parts[::2]]
    return '"'.join(parts)


FORMS = {
    "crlf and bom": lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda t: t.replace("\n", "\r").encode(),
    **{name: lambda t, name=name: t.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "cp1252": lambda t: f"// Müller’s\n{spaced(t, chr(0xA0))}".encode("cp1252"),
    "tabs": lambda t: spaced(t, "\t").encode(),
    "no-break spaces": lambda t: spaced(t, "\u00a0\u200b").encode(),
    "fence": lambda t: f"```\n{t}```".encode(),
    "open fence": lambda t: f"````mlir\n{t}".encode(),
    "bug report": lambda t: REPORT.format(t).encode(),
    "gzip": lambda t: gzip.compress(t.encode(), mtime=0),
    "bzip2": lambda t: bz2.compress(t.encode()),
    "xz": lambda t: lzma.compress(t.encode()),
    "all at once": lambda t: gzip.compress(REPORT.format(spaced(t, "\u00a0")).replace("\n", "\r\n").encode("utf-16"), mtime=0),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_module(tmp_path, form):
    (tmp_path / "m").write_bytes(FORMS[form](CLEAN))
    assert str(ir.load(tmp_path / "m")) == CLEAN
    assert hlocheck("verify", "-", stdin=FORMS[form](CLEAN))[1].startswith("<stdin>: valid")


def test_parse_takes_pasted_text_and_keeps_its_line_numbers():
    assert str(ir.parse("\ufeff" + REPORT.format(CLEAN))) == CLEAN
    with pytest.raises(ir.ParseError, match="9:13: unknown opcode"):
        ir.parse(REPORT.format(FIRST.replace("constant", "konstant")))


@pytest.mark.parametrize(
    "text",
    [FIRST + "/*\nHloModule no\n*/\n\ufeff" + SECOND, f"```\n{FIRST}```\nor\n```\n{SECOND}```"],
)
def test_several_modules_in_one_file(tmp_path, text):
    path = tmp_path / "m.txt"
    path.write_text(text, encoding="utf-8")
    found = {source.name: source.load().name for source in ir.find_modules(path)}
    assert found == {f"{path}#1": "first", f"{path}#2": "second"}
    assert ir.load(f"{path}#2").name == ir.load(f"{path}#second").name == "second"
    assert ir.load(f"{path}#2").location.line in (8, 9)
    status, message = hlocheck("run", path)
    assert (status, f"choose one, as in {path}#2, from #1 first, #2 second" in message) == (2, True)
    with pytest.raises(ir.InputError, match="has no module #3"):
        ir.load(f"{path}#3")


def test_a_bad_module_does_not_hide_the_next(tmp_path):
    (tmp_path / "m").write_text(FIRST[:-3] + "\n" + SECOND)
    rows = json.loads(CliRunner().invoke(main, ["verify", "--json", str(tmp_path / "m")]).stdout)
    assert [(row["valid"], row.get("line")) for row in rows] == [(False, 4), (True, None)]


def test_a_dump_folder(tmp_path):
    pytest.importorskip("jax")
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    script = "import jax, numpy; jax.jit(jax.numpy.tanh)(numpy.ones(3))"
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "XLA_FLAGS": flags}, check=True
    )

    def kinds():
        return [(s.name.split(".", 2)[2], s.load().name) for s in ir.find_modules(tmp_path)]

    stages = ["before_optimizations", "cpu_after_optimizations"]
    assert kinds() == [(f"{stage}.txt", "jit_tanh") for stage in stages]
    with pytest.raises(ir.InputError, match=r"holds 2 modules; choose one of module_0000\."):
        ir.load(tmp_path)
    for path in tmp_path.glob("*_optimizations.txt"):
        path.unlink()
    assert kinds() == [(f"{stage}.hlo.pb", "jit_tanh") for stage in stages]


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "1:1: expected a computation"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "cannot read"),
        (FIRST.encode().replace(b" = ", b" =\0"), "3:6: expected"),
        (b"\x7fELF\x02\x01\0\0\0", "1:1: expected"),
        (saved(np.savez, np.ones(2)), "an .npz file, not a module"),
        (gzip.compress(tarfile.TarInfo("dump").tobuf(), mtime=0), "unpack it"),
        (b"```\n```", "expected a computation"),
    ],
    ids=range(7),
)
def test_what_is_not_a_module_is_named(data, words):
    status, message = hlocheck("verify", "-", stdin=data)
    assert status == 2
    assert words in message


def test_an_empty_folder_is_an_error(tmp_path):
    assert hlocheck("verify", tmp_path) == (
        2,
        f"error: there is no module in the folder {tmp_path}\n",
    )


DIFFERENCE = "x.1 = s32[2] parameter(0)\ny.2 = s32[2] parameter(1)\nd = subtract(x.1, y.2)"
X, Y = np.int32([5, 7]), np.int32([1, 2])


def run_with(tmp_path, files, text=DIFFERENCE):
    for n, data in enumerate(files):
        (tmp_path / str(n)).write_bytes(data)
    inputs = ",".join(str(tmp_path / str(n)) for n in range(len(files)))
    return hlocheck("run", "-", "--backend", "ref", "--inputs", inputs, stdin=text)


@pytest.mark.parametrize(
    "files",
    [
        [saved(np.savez, X, Y)],
        [saved(np.savez_compressed, arg1=Y, arg0=X.astype(">i4"))],
        [saved(np.savez, y=Y, x=X)],
        [saved(np.save, X), saved(np.save, Y)],
    ],
    ids=["in order", "numbered", "named", "one file each"],
)
def test_inputs(tmp_path, files):
    status, text = run_with(tmp_path, files)
    assert (status, text.splitlines()[-1]) == (0, "[4 5]")


def test_plain_inputs_may_have_a_device_axis(tmp_path):
    module = hlo("x = s32[2] parameter(0)\nr = s32[2] all-reduce(x), to_apply={add s32}")
    assert run_with(tmp_path, [saved(np.save, [X, Y, Y])], str(module))[1].count("[ 7 11]") == 3


class Trap:
    def __reduce__(self):
        return pytest.fail, ("an input was unpickled",)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (saved(np.savez, X), "needs arr_0: s32[2], arr_1: s32[2]"),
        (saved(np.savez, a=X, b=Y), "holds a, b, but the module needs arg0: s32[2]"),
        (saved(np.savez, X, Y[:1]), "must be s32[2] (int32), not int32[1]"),
        (saved(np.savez, X, Y / 2), "must be s32[2] (int32), not float64[2]"),
        (saved(np.savez, X, np.array([Trap()])), "pickled"),
        (saved(np.save, X).replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }"), "--max-array-bytes"),
        (saved(np.savez, X, Y, devices=10**9), "--max-devices"),
        (b"5 7\n1 2", "not a plain .npz or .npy"),
    ],
    ids=range(8),
)  # fmt: skip
def test_wrong_inputs_say_what_was_expected(tmp_path, data, words):
    status, message = run_with(tmp_path, [data])
    assert status == 2
    assert words in message


def test_damaged_inputs_raise_only_our_errors(tmp_path):
    path, source, refused = BUNDLED / "models/softmax.hlo", random.Random(0), 0
    module, plain = ir.load(path), saved(np.savez, **np.load(path.with_suffix(".npz")))
    for _ in range(300):
        data = bytearray(source.choice([plain, saved(np.save, X)]))
        data[source.randrange(-100, 100)] = source.randrange(256)
        (tmp_path / "x").write_bytes(data[: source.choice([None, source.randrange(len(data))])])
        try:
            corpus.load_inputs(tmp_path / "x", module)
        except ir.HloError:
            refused += 1
    assert refused > 150
