"""The CPU time that an unrestricted campaign takes to find each planted fault.

    python benchmarks/planted/hunt.py [--seed S] [--limit SECONDS] [PART OF A NAME...]

Each fault is planted in a copy of the sources. A failure counts only if the sound compiler does
not fail on the same module, inputs and options.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faults import Fault, load_faults

SOURCES = Path(__file__).resolve().parents[2]
DEVICES = (1, 1, 1, 4)


def _search(seed: int, limit: float, folder: Path) -> dict[str, object]:
    """Runs in a process that imports the faulty copy."""
    from hlocheck import gpu
    from hlocheck.difftest.campaign import Report, Settings, run_campaign
    from hlocheck.difftest.workers import keep_freed_memory

    assert Path(gpu.__file__).is_relative_to(folder), "the faulty copy was not imported"
    keep_freed_memory()
    outcome: dict[str, object] = {"failure": None}
    replayed: set[str] = set()

    def is_planted(replay: str) -> bool:
        command = [sys.executable, "-m", "hlocheck.difftest.cli", *shlex.split(replay)[1:]]
        sound = {**os.environ, "PYTHONPATH": str(folder / "sound")}
        return subprocess.run(command, env=sound, capture_output=True).returncode in (0, 3)

    def watch(report: Report) -> None:
        outcome.update(seconds=time.process_time(), modules=report.modules)
        for finding in report.findings:
            if finding.replay not in replayed and is_planted(finding.replay):
                outcome.update(failure=finding.failure)
            replayed.add(finding.replay)
        if outcome["failure"] or time.process_time() > limit:
            raise KeyboardInterrupt

    settings = Settings(
        seed=seed,
        devices=DEVICES,
        options={"device": "simulator"},
        folder=folder / "findings",
        shrink_seconds=0,
    )
    run_campaign(settings, None, None, jobs=0, progress=watch)
    return outcome


def _hunt(fault: Fault, seed: int, limit: float) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        for copy in ("sound", "faulty"):
            for part in ("ir", "ref", "gpu", "corpus", "difftest"):
                skipped = shutil.ignore_patterns("cases", "__pycache__")
                shutil.copytree(SOURCES / part, folder / copy / "hlocheck" / part, ignore=skipped)
        gpu = folder / "faulty/hlocheck/gpu"
        (gpu / fault.file).write_text(fault.planted_in(gpu), "utf-8")
        output = subprocess.check_output(
            [sys.executable, __file__, f"--seed={seed}", f"--limit={limit}", f"--inside={folder}"],
            env={**os.environ, "PYTHONPATH": str(folder / "faulty"), "OPENBLAS_NUM_THREADS": "1"},
        )
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only faults whose name or area has one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=300, help="CPU seconds for each fault")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        print(json.dumps(_search(args.seed, args.limit, args.inside)))
        return
    times = []
    print("| Area | Fault | Shows as | Modules | CPU seconds |\n|---|---|---|---|---|")
    for fault in load_faults():
        if args.names and not any(name in f"{fault.area} {fault.name}" for name in args.names):
            continue
        found = _hunt(fault, args.seed, args.limit)
        times.append(found["seconds"] if found["failure"] else float("inf"))
        shown = found["failure"] or "**not found**"
        row = [fault.area, fault.name, shown, f"{found['modules']:,}", f"{found['seconds']:.0f}"]
        print(f"| {' | '.join(row)} |", flush=True)
    in_time = sum(seconds <= args.limit for seconds in times)
    print(
        f"\n{in_time} of {len(times)} found within {args.limit:.0f} CPU seconds each; "
        f"the median is {statistics.median(times):.0f}"
    )


if __name__ == "__main__":
    main()
