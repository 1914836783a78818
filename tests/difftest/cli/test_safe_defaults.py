"""With default settings, no command loses, leaks or misreads anything."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from hlocheck import corpus, ir
from hlocheck.difftest.cli import main

NEGATE = "x = f32[2] parameter(0)\ny = f32[2] negate(x)\n"
SHARDED = "HloModule m, num_partitions=8\nENTRY e { x = f32[8] parameter(0), sharding={devices=[8]<=[8]} }"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.hlo").write_text(NEGATE)


def hlocheck(line, *more):
    result = CliRunner().invoke(main, [*shlex.split(line), *more], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    "line",
    [
        "run m.hlo -b ref --inputs in.npz --out in.npz",
        "run m.hlo#1 -b ref --out link",
        "run m.hlo -b ref --inputs in.npz,m.hlo --out ./in.npz",
        "numerics m.hlo --html m.hlo",
        "partition . --out m.hlo",
        "partition m.hlo --out m.hlo",
        "diff in.npz -b ref --against m.hlo --html m.hlo",
        "corpus . -b ref --junit m.npz",
        "corpus . -b ref --expected-failures known --html known",
    ],
)
def test_an_output_never_replaces_an_input(line):
    np.savez("in.npz", x=np.float32([1, 2]), other=np.ones(9))
    np.savez("m.npz", arg0=np.float32([1, 2]), out0=np.float32([-1, -2]))
    Path("known").write_text("# None yet.")
    os.symlink("m.hlo", "link")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, said = hlocheck(line)
    assert status == 2 and ("not JUnit XML" if "--junit" in line else "is an input") in said
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "save",
    [lambda x: np.savez("in", x=x), lambda x: save_file({"x": x}, "in.npz")],
    ids=["npz", "safetensors"],
)
@pytest.mark.parametrize(("element", "status"), [("bf16", 0), ("f16", 2), ("s16", 2), ("u16", 2)])
def test_bf16_is_read_as_no_other_type(save, element, status):
    save(np.float32([1, 2]).astype(ml_dtypes.bfloat16))
    Path("m.hlo").write_text(f"x = {element}[2] parameter(0)")
    found, said = hlocheck("run m.hlo -b ref --inputs in.npz")
    assert found == status and ("is bfloat16[2]" if status else "[1. 2.]") in said


@pytest.mark.parametrize(
    ("arrays", "element", "words"),
    [
        ({"x": np.float16([1, 2]), "arg_types": ["bfloat16"]}, "bf16", "stated to be bfloat16"),
        ({"x": np.int32([1, 2]), "arg_types": ["float32"]}, "f32", "stated to be float32"),
        ({"x": np.uint8([1, 2]), "arg_types": ["uint8", "int4"]}, "u8", "2 types for 1 arrays"),
        ({"x": np.ones(2, ml_dtypes.float8_e4m3fn)}, "f8e5m2", "do not look like f8e5m2"),
        ({"x": np.ones(2, ml_dtypes.float8_e5m2)}, "f8e5m2", 'arg_types=["float8_e5m2"]'),
        ({"x": np.zeros(2, "V4")}, "f32", "do not look like f32"),
    ],
)
def test_no_bits_are_taken_for_another_type(arrays, element, words):
    np.savez("in.npz", **arrays)
    with pytest.raises(ir.InputError) as raised:
        corpus.load_inputs("in.npz", ir.parse(f"x = {element}[2] parameter(0)"))
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-b xla -O disable=algsmip", "did you mean 'algsimp'"),
        ("-b xla -O disable=algsmip -O disable=dce", "'algsmip'"),
        ("-b xla -O xla_disable_hlo_passes=algsmip", "'algsmip'"),
        ("-b xla-gpu -O disable=algsmip", "did you mean 'algsimp'"),
        ("-b gpu -O disable=fusoin", "fusoin"),
        ("-b gpu -O disable=3", "3"),
        ("-b gpu -O deterministic=no", "true or false"),
        ("-b gpu -O simulator_peer_access=off", "true or false"),
        ("-b gpu -O simulator_seed=x", "whole number"),
        ("-b ref --max-array-bytes 1,5G", "write a number"),
        ("-b ref -O isolated=no", "true or false"),
        ("-b ref -O isolated=true -O timeout=soon", "positive number"),
        ("-b ref --inputs in.npy --devices 2", "--devices is 2"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    if "xla" in options:
        pytest.importorskip("jax_plugins.xla_cuda12" if "xla-gpu" in options else "jaxlib")
    np.save("in.npy", np.float32([1, 2]))
    status, said = hlocheck(f"diff m.hlo {options}")
    assert status == 2 and words in said


def test_passes_that_only_some_modules_meet_can_be_disabled():
    pytest.importorskip("jaxlib")
    assert (
        hlocheck("run m.hlo -b xla -O 'disable=algsimp, sharding-propagation,shardy-xla'")[0] == 0
    )


@pytest.mark.parametrize(
    "backend",
    ["xla", "xla-gpu", "gpu -O device=simulator", f"command -O run={sys.executable}"],
    ids=lambda x: x[:7],
)
def test_the_limit_on_devices_holds_for_sharded_modules(backend):
    if "xla" in backend:
        pytest.importorskip("jax_plugins.xla_cuda12" if "xla-gpu" in backend else "jaxlib")
    Path("m.hlo").write_text(SHARDED)
    status, said = hlocheck(f"diff m.hlo --max-devices 4 -b {backend}")
    assert status == 2 and "--max-devices" in said


STAGES = "before_optimizations", "0000.p.after_algsimp.before_dce", "cpu_after_optimizations"


@pytest.mark.parametrize(("kept", "status"), [((0, 1, 2), 0), ((0, 1), 3), ((1, 2), 3)])
def test_only_a_whole_dump_passes(kept, status):
    for n in kept:
        Path(f"module_0000.f.{STAGES[n]}.txt").write_text(f"HloModule f\nENTRY e {{\n{NEGATE}}}")
    assert hlocheck("passes .")[0] == status


def test_a_file_of_a_dump_that_ends_before_its_entry_is_no_evidence():
    header = "HloModule f, entry_computation_layout={(f32[2])->f32[2]}\n"
    Path(f"module_0000.f.{STAGES[0]}.txt").write_text(f"{header}ENTRY e {{\n{NEGATE}}}")
    Path(f"module_0000.f.{STAGES[2]}.txt").write_text(f"{header}fused {{\n{NEGATE}}}")
    status, said = hlocheck("passes .")
    assert status == 3 and "cut short" in said


def test_a_failure_against_another_module_is_saved_and_replays():
    place = ', metadata={source_file="/secret/m.py" source_line=1}'
    Path("wrong.hlo").write_text(NEGATE.replace("negate(x)", f"abs(x){place}"))
    status, said = hlocheck("diff wrong.hlo -b ref --against m.hlo --out bug --json")
    assert status == 1 and all(b"secret" not in x.read_bytes() for x in Path("bug").glob("*/*"))
    assert hlocheck(json.loads(said)[0]["replay"].removeprefix("hlocheck"))[0] == 1


def test_a_slow_command_is_a_failure_only_past_its_own_timeout():
    slow = shlex.join([sys.executable, "-Sc", "import time; time.sleep(0.6)"])
    status, said = hlocheck("reduce m.hlo --time 0.1 --test", slow)
    assert status == 2 and "exits with 0" in said
    status, said = hlocheck("reduce m.hlo --time 0.1 --timeout 0.1 --test", slow)
    assert status == 2 and "does not test the module" in said
    hangs = shlex.join(["sh", "-c", 'if grep -q negate "$0"; then sleep 60; fi'])
    status, said = hlocheck("reduce m.hlo --time 0.1 --timeout 2 --test", hangs)
    assert status == 0 and "\nhang\n" in said


def test_a_reduced_case_can_be_reduced_again_in_its_folder():
    test = shlex.join(
        [sys.executable, "-Sc", "import sys; sys.exit('negate' in open(sys.argv[1]).read())"]
    )
    file = json.loads(hlocheck("reduce m.hlo --json --test", test)[1])["file"]
    status, said = hlocheck(f"reduce {file} --inputs {file[:-3]}npz --json --test", test)
    assert (status, json.loads(said)["file"]) == (0, file)


STUCK = """import os, subprocess, sys, time
text = open(sys.argv[1]).read()
if "negate" in text and "abs" not in text and sys.argv[-1] == "later" and not os.path.exists("seen"):
    sys.exit(open("seen", "w").write("1"))
if sys.argv[-1] == "later" and not os.path.exists("seen"):
    sys.exit("negate" in text)
child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(300)"])
open("pids.part", "w").write(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "pids")
time.sleep(300)"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def stopped(words, number):
    """Signal a command once its program is stuck, and see that it leaves nothing behind."""
    Path("stuck.py").write_text(STUCK)
    (scratch := Path("scratch").absolute()).mkdir()
    start = "import signal; signal.signal(2, signal.default_int_handler); from hlocheck.difftest.cli import main; main()"
    process = subprocess.Popen(
        [sys.executable, "-c", start, *words],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
    )
    eventually(lambda: Path("pids").exists() or process.poll() is not None)
    process.send_signal(number)
    said = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "Traceback" not in said, said
    eventually(lambda: all(map(is_gone, Path("pids").read_text().split())))
    eventually(lambda: not list(scratch.iterdir()))
    return said


@on_linux
@pytest.mark.parametrize("words", ["diff m.hlo", "diff m.hlo -O isolated=true", "corpus ."])
def test_termination_leaves_no_process_and_no_folder(words):
    np.savez("m.npz", arg0=np.float32([1, 2]), out0=np.float32([-1, -2]))
    stopped(
        [*words.split(), "-b", "command", "-O", f"run={sys.executable} -S stuck.py"], signal.SIGTERM
    )


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_reduction_saves_the_best_so_far(number):
    Path("m.hlo").write_text(NEGATE + "z = f32[2] abs(y)")
    said = stopped(
        ["reduce", "m.hlo", "--test", f"{sys.executable} -S stuck.py {{}} later"], number
    )
    (saved,) = Path("findings").glob("*.hlo")
    text = str(corpus.load_case(saved).module)
    assert "negate" in text and "abs" not in text and f"hlocheck reduce {saved}" in said
