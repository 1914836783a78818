"""What works, and what is said, when optional packages are missing."""

import subprocess
import sys

import pytest

NVIDIA = ["cuda", "cupy", "nvidia"]
SQUARE = "x = s32[] constant(3)\ny = multiply(x, x)"


def python_without(packages, script, *words, stdin=""):
    hidden = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
    command = [sys.executable, "-c", f"{hidden}\n{script}", *words]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def hlocheck_without(packages, *words, stdin=""):
    script = "from hlocheck.difftest.cli import main; main()"
    return python_without(packages, script, *words, stdin=stdin)


def test_ir_and_ref_need_only_numpy_and_ml_dtypes():
    script = f"from hlocheck import corpus, ir, ref; print(ref.run(ir.parse({SQUARE!r})))"
    others = ["jax", "jaxlib", "click", "rich", "hypothesis"]
    assert python_without(NVIDIA + others, script) == (0, "9\n")


def test_the_reference_runs_from_the_command_line_with_no_nvidia_package():
    status, text = hlocheck_without(NVIDIA, "run", "-", "--backend", "ref", stdin=SQUARE)
    assert (status, text.splitlines()[-1]) == (0, "9")


@pytest.mark.parametrize(
    ("missing", "words", "text", "advice"),
    [
        (NVIDIA, [], SQUARE, "pip install cuda-bindings nvidia-cuda-nvrtc-cu12"),
        (["cupy"], ["-O", "device=cuda"], SQUARE, "`cuda13` extra"),
        (["jax", "jaxlib"], ["-b", "ref"], "func.func @main() { return }", "`xla` extra"),
    ],
    ids=["nvrtc", "cupy", "jax"],
)
def test_a_missing_package_says_what_to_install(missing, words, text, advice):
    status, message = hlocheck_without(missing, "run", "-", *words, stdin=text)
    assert status == 3
    assert advice in message


def test_help_loads_nothing_heavy():
    heavy = [*NVIDIA, "numpy", "hypothesis", "rich", "jax"]
    status, text = hlocheck_without(heavy, "--help")
    assert (status, text[:6]) == (0, "Usage:"), text
