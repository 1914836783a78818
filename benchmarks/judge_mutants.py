"""Plants one fault at a time in the judge, and sees whether its tests notice.

usage: python benchmarks/judge_mutants.py [WORD...]   (only the faults whose file has that word)
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = [
    f"tests/difftest/{name}.py"
    for name in (
        "oracle/test_decision",
        "evidence/test_patterns",
        "evidence/sources/test_sources",
        "evidence/test_evidence",
    )
]
# Each is a file in difftest/, a text that it holds once, and what takes its place.
FAULTS = [
    ("oracle/decision", "if all(isinstance(x, Proved)", "if any(isinstance(x, Proved)"),
    ("oracle/decision", "obligations = (form, *arrays)", "obligations = arrays"),
    ("oracle/decision", "any(x.is_adverse for x in unknowns)", "False"),
    ("oracle/decision", "return _soundest(refutations)\n", "pass\n"),
    ("evidence/outcomes", "if len(proofs) < len(outcomes):", "if not proofs and outcomes:"),
    ("evidence/sources/bounds", "if fit.holds:", "if True:"),
    ("evidence/sources/rounding", "if fit.holds:", "if fit.error < 0.01:"),
    ("evidence/sources/steps", "if array.equals(steps.results) else", "if True else"),
    ("evidence/sources/steps", "isinstance(outcome, Proved | Refuted)", "False"),
    ("evidence/sources/fusion", "are_rare_flips or along", "True or along"),
    ("evidence/sources/wider", "if not 0.7 < share < 1.3:", "if True:"),
    ("evidence/sources/statistical", "if not wrong.any():", "if True:"),
    ("evidence/sources/finiteness", "if not wrong.any() or", "if True or"),
    (
        "evidence/sources/finiteness",
        "wrong = is_new & spread.far_out(array.actual)",
        "wrong = is_new",
    ),
    ("evidence/sources/kernels", 'Refuted("per-kernel") if is_shown', "Unknown() if is_shown"),
    ("evidence/patterns", "if may_show_bias and", "if False and"),
    ("evidence/patterns", "return self._has_stray_element(actual, centre, limit)", "return False"),
    ("evidence/patterns", "if ((found.squares > allowed) & (allowed > 0)).any():", "if False:"),
    ("evidence/choices", "return (updated & ~won)", "return (updated & won & ~won)"),
    ("evidence/choices", "if not known or any(", "if known or any("),
    ("evidence/step", "if admits(near):", "if True:"),
    ("evidence/step", "if op.opcode in ROUNDS_TO_A_GRID and", "if False and"),
    ("evidence/noise", "return self.profile.rounds_each_op and self.gain == 1", "return False"),
]


def is_caught(folder, name, old, new):
    path = folder / f"hlocheck/difftest/{name}.py"
    text = path.read_text("utf-8")
    if text.count(old) != 1:
        raise SystemExit(f"{name}.py holds {old!r} {text.count(old)} times")
    path.write_text(text.replace(old, new), "utf-8")
    environment = {**os.environ, "PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *TESTS]
    status = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).returncode
    path.write_text(text, "utf-8")
    return status == 1


def main():
    faults = [x for x in FAULTS if not sys.argv[1:] or any(word in x[0] for word in sys.argv[1:])]
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "difftest", Path(folder, "hlocheck/difftest"))
        for package in "ir", "ref", "gpu", "corpus":
            Path(folder, "hlocheck", package).symlink_to(ROOT / package)
        for name, old, new in faults:
            caught = is_caught(Path(folder), name, old, new)
            missed += not caught
            print(f"{'caught' if caught else 'MISSED'} {name}: {new.strip()}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} planted faults were caught")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
