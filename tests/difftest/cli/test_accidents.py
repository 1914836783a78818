"""Slips that users make on the command line and in the library lose nothing, and are named."""

import json
import shlex
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from hlocheck import corpus, difftest, gpu, ir, ref
from hlocheck.difftest.backends.options import parse_options
from hlocheck.difftest.cli import main

TEXT = "x = f32[2] parameter(0)\ny = f32[2] parameter(1)\ns = sine(x)\nr = subtract(s, y)\n"
MODULE = ir.parse(TEXT)
X = np.float32([1, 2])


class CrashesOnSine:
    name, device, profile = "crashes", "nothing", difftest.Profile()

    def require_available(self):
        pass

    def run(self, module, device_args):
        if "sine(" in str(module):
            raise RuntimeError("cannot open '/home/secret/kernels.so'")
        return ref.run_replicated(module, device_args)


CRASHES = f"{__name__}:CrashesOnSine"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.hlo").write_text(TEXT)


def hlocheck(line, *more):
    result = CliRunner().invoke(main, [*shlex.split(line), *more], catch_exceptions=False)
    return result.exit_code, result.output


def files(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.hlo -b ref --out weights.npz",
        "run m.hlo -b ref --out other.hlo",
        "diff -b ref --html other.hlo m.hlo",
        "numerics m.hlo --html train.py",
        "partition m.hlo --out weights.npz",
        "corpus -b ref --junit train.py",
        "corpus -b ref --html train.py",
        "report . --html train.py",
        "compile m.hlo --dump .",
    ],
)
def test_an_output_replaces_no_file_of_another_kind(line):
    np.savez("weights.npz", w=X)
    for name in ("other.hlo", "train.py", "thunks.txt"):
        Path(name).write_text("mine")
    before = files()
    status, said = hlocheck(line)
    assert status == 2 and "delete the file first" in said and files() == before


@pytest.mark.parametrize("line", ["run m.hlo -b ref --out", "numerics m.hlo --html"])
def test_an_output_replaces_an_earlier_one(line):
    assert hlocheck(line, "saved")[0] == 0
    before = files()
    assert hlocheck(line, "saved", "--seed", "1")[0] == 0 and files() != before


def test_a_dump_replaces_the_earlier_dump_and_nothing_else():
    Path("n.hlo").write_text("x = f32[2] parameter(0)")
    assert hlocheck("compile n.hlo --dump fresh")[0] == hlocheck("compile m.hlo --dump d")[0] == 0
    assert "kernels-0.ptx" in files("d").keys() - files("fresh").keys()
    mine = {"kernels-0.cu": b"edited", "03-mine.hlo": b"mine"}
    for name, data in mine.items():
        Path("d", name).write_bytes(data)
    assert hlocheck("compile m.hlo --dump d")[0] == 2
    assert hlocheck("compile n.hlo --dump d")[0] == 0
    assert files("d") == files("fresh") | mine


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("diff m.hlo -b ref --inputs ''", "--inputs is empty"),
        ("diff m.hlo -b ref --outputs=", "--outputs is empty"),
        ("diff m.hlo -b ref --against ''", "--against is empty"),
        ("reduce m.hlo --out ''", "--out is empty"),
        ("compile m.hlo --dump ''", "--dump is empty"),
        ("fuzz -b ref -n 1 --ops ''", "--ops is empty"),
        ("diff m.hlo -b gpu -b ref", "--backend only once"),
        ("run m.hlo -b ref --inputs x.npy --inputs y.npy", "--inputs only once"),
        ("run m.hlo -b ref --inputs y.npy,x.npy", "give them as x, y"),
    ],
)
def test_no_option_is_dropped_or_misread(line, words):
    np.save("x", X), np.save("y", X)
    status, said = hlocheck(line)
    assert status == 2 and words in said


def test_a_program_may_be_named_like_a_truth_value():
    assert parse_options(["run=true", "isolated=true"]) == {"run": "true", "isolated": True}


def test_a_one_byte_argument_is_read_once_its_type_is_named():
    x, module = X.astype(ml_dtypes.float8_e4m3fn), ir.parse("x = f8e4m3fn[2] parameter(0)")
    np.savez("named", x, arg_types=["float8_e4m3fn"])
    assert corpus.load_inputs("named.npz", module)[0][0].tolist() == [1, 2]
    with pytest.raises(ir.InputError, match="stated to be float8_e4m3fn"):
        corpus.load_inputs("named.npz", ir.parse("x = f8e4m3fnuz[2] parameter(0)"))


def test_a_command_that_fails_on_everything_is_refused():
    status, said = hlocheck("reduce m.hlo --time 1 --test", f"{sys.executable} -S missing.py")
    assert status == 2 and "does not test the module" in said and "No such file" in said
    assert not files("findings")


def test_a_folder_gives_its_hlo_and_its_mlir_but_not_the_mlir_of_a_dump():
    Path("module_0000.jit_f").mkdir()
    for name in ("z.mlir", "module_0000.jit_f.kernel.mlir", "module_0000.jit_f/module.mlir"):
        Path(name).write_text("func.func @main(")
    assert [source.name for source in ir.find_modules(".")] == ["m.hlo", "z.mlir"]


def test_a_finding_has_no_private_path_and_keeps_its_edits():
    assert hlocheck(f"reduce m.hlo --time 2 -b {CRASHES}")[0] == 0
    (script,) = Path("findings").glob("*.py")
    assert "kernels.so" in json.loads(script.with_suffix(".json").read_text())["diagnostic"]
    assert not any(b"secret" in data for data in files("findings").values())
    script.write_text(script.read_text() + "# Edited.\n")
    before = files("findings")
    assert hlocheck(f"reduce m.hlo --time 2 -b {CRASHES}")[0] == 0
    assert files("findings").items() > before.items()


@pytest.mark.parametrize("outcome", ["inconclusive", "unsupported"])
def test_a_finding_that_cannot_be_judged_is_not_fixed(outcome, monkeypatch, capsys):
    from hlocheck.difftest.findings import records

    assert hlocheck(f"reduce m.hlo --time 2 -b {CRASHES}")[0] == 0
    monkeypatch.setattr(records, "replay", lambda *_: difftest.Verdict(outcome, "crashes", ""))
    assert pytest.main(["findings", "-p", "no:cacheprovider"]) == pytest.ExitCode.TESTS_FAILED
    assert "nothing shows that the fault is fixed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ir.parse(Path("m.hlo")), "ir.load"),
        (lambda: ir.parse(TEXT.encode()), "takes a str"),
        (lambda: ir.load(MODULE), "expected the path"),
        (lambda: ir.verify(TEXT), "expected a module"),
        (lambda: ref.run("m.hlo", X, X), "expected a module"),
        (lambda: ref.run_replicated("m.hlo", [[X, X]]), "expected a module"),
        (lambda: gpu.compile("m.hlo"), "expected a module"),
        (lambda: corpus.load_inputs(MODULE, "in.npz"), "expected a module"),
        (lambda: corpus.find_cases("missing"), "missing$"),
        (lambda: ref.run(MODULE, np.ma.array(X, mask=[0, 1]), X), "masked"),
        (lambda: ref.run(ir.parse("x = f16[] parameter(0)"), 1e9), "out of range"),
        (lambda: difftest.check(MODULE, backend="ref", seed=None), "seed"),
        (lambda: difftest.numerics(MODULE, seed=-1), "seed"),
        (lambda: difftest.check(MODULE, backend="ref", strict="false"), "True or False"),
        (lambda: difftest.check(MODULE, backend=ref), "no backend"),
        (lambda: difftest.check(MODULE, backend=CrashesOnSine(), rtoll=1), "no option rtoll"),
        (lambda: difftest.check_replicated(MODULE, [], "ref"), "no device"),
    ],
)
def test_a_slip_in_the_library_is_named(call, words):
    with pytest.raises(ir.InputError, match=words):
        call()
