"""The CPU time that an unrestricted campaign takes to find each planted fault.

    python benchmarks/planted/hunt.py [--seed S] [--limit SECONDS] [--sharded] [PART OF A NAME...]

One campaign serves for all. It starts with every fault planted in a copy of the sources. A failure
is traced to one fault by bisection; that fault is taken out, and the same modules are run again.
So a fault's time is that of the campaign up to the first module that fails with it alone, and
passes without it.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from faults import Fault, load_faults

SOURCES = Path(__file__).resolve().parents[2]
_SLOW_IMPORTS = (
    "numpy",
    "numpy.random",
    "ml_dtypes",
    "cuda.bindings.nvrtc",
    "diskcache",
    "hypothesis",
)
"""Imported once, before any fork."""


def _probe(folder: Path, function: str, args: Sequence[Any]) -> Any:
    sys.path.insert(0, str(folder))
    gpu = importlib.import_module("hlocheck.gpu")
    assert str(gpu.__file__).startswith(str(folder)), "the faulty copy was not imported"
    return getattr(importlib.import_module("probe"), function)(*args)


class Copy:
    """The sources, with some faults planted."""

    def __init__(self, folder: Path, faults: Sequence[Fault]) -> None:
        self.folder, self.gpu = folder, folder / "hlocheck/gpu"
        for part in ("ir", "ref", "gpu", "corpus", "difftest"):
            skipped = shutil.ignore_patterns("cases", "__pycache__")
            shutil.copytree(SOURCES / part, folder / "hlocheck" / part, ignore=skipped)
        self.sound = {f.file: (self.gpu / f.file).read_text("utf-8") for f in faults}
        self.times = itertools.count(1)

    def call(self, planted: Sequence[Fault], function: str, *args: Any) -> Any:
        for name, text in self.sound.items():
            for fault in (fault for fault in planted if fault.file == name):
                text = fault.planted_in(text)
            if text != (self.gpu / name).read_text("utf-8"):
                (self.gpu / name).write_text(text, "utf-8")
                # Python's bytecode cache goes by whole seconds.
                os.utime(self.gpu / name, (0, next(self.times)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_probe, self.folder, function, args).result()

    def culprit(self, suspects: Sequence[Fault], run: bytes) -> tuple[Fault, str] | None:
        """A fault that is enough to make this run fail, and how it then fails."""
        failure = None
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            failure = self.call(first, "failure", run)
            suspects = first if failure else second
        failure = failure or self.call(suspects, "failure", run)
        return (suspects[0], failure) if failure else None


def hunt(faults: list[Fault], settings: dict[str, Any], limit: float, folder: Path) -> list[float]:
    copy, hidden, times, has_died = Copy(folder, faults), list(faults), [], False
    excused: set[int] = set()
    print("| Area | Fault | Shows as | Module | CPU seconds |\n|---|---|---|---|---|")
    while hidden:
        try:
            args = folder / "progress", settings, limit, excused, has_died
            (number, seconds, run), has_died = copy.call(hidden, "search", *args), False
        except BrokenProcessPool:
            has_died = True
            continue
        if run is None:
            for fault in hidden:
                print(f"| {fault.area} | {fault.name} | not found | {number:,} | {seconds:.0f} |")
            break
        if failure := copy.call([], "failure", run):
            print(f"module {number} fails with no fault planted: {failure}", file=sys.stderr)
            print(copy.call([], "account", run), file=sys.stderr)
        if failure or not (found := copy.culprit(hidden, run)):
            print(f"module {number} is left out: no one fault explains it", file=sys.stderr)
            excused.add(number)
            continue
        fault, failure = found
        hidden.remove(fault)
        times.append(seconds)
        print(
            f"| {fault.area} | {fault.name} | {failure} | {number:,} | {seconds:.0f} |", flush=True
        )
    return times + [float("inf")] * len(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only faults whose name or area has one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=300, help="CPU seconds of the campaign")
    for name in ("--ops", "--types"):  # To see whether a fault that was missed can show at all.
        parser.add_argument(name, type=lambda text: tuple(text.split(",")), default=())
    parser.add_argument("--sharded", action="store_true", help="hunt the partitioner's faults")
    args = parser.parse_args()
    faults = [f for f in load_faults() if (f.area == "partitioner") == args.sharded]
    faults = [f for f in faults if any(n in f"{f.area} {f.name}" for n in args.names or [""])]
    if not faults:
        parser.error("no fault has such a name")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOCHECK_CACHE"] = str(Path(folder, "cache"))
        settings = {
            "seed": args.seed,
            "ops": args.ops,
            "types": args.types,
            "sharded": args.sharded,
        }
        times = hunt(faults, settings, args.limit, Path(folder).resolve())
    print(
        f"\n{sum(seconds <= args.limit for seconds in times)} of {len(times)} found within "
        f"{args.limit:.0f} CPU seconds each; the median is {statistics.median(times):.0f}"
    )


if __name__ == "__main__":
    main()
