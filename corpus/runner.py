"""Runs folders of cases on an executor that it is handed."""

import fnmatch
import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..ir import (
    HloError,
    InputError,
    LimitError,
    Module,
    ParseError,
    UnsupportedError,
    VerifyError,
    verify,
)
from ..ir.values import flatten
from .case import load_case
from .checks import compare

Executor = Callable[[Module, Sequence[Sequence[Any]]], Sequence[Any]]
"""Gives one result for each device's arguments."""

BUNDLED = Path(__file__).with_name("cases")


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    """pass, close, fail, unsupported, invalid (the case is bad), expected-fail or unexpected-
    pass.
    """
    detail: str = ""
    opcodes: tuple[str, ...] = ()
    seconds: float = 0.0


def find_cases(paths: Iterable[str | os.PathLike[str]] = ()) -> dict[str, Path]:
    """By name: a case's path from the folder that was given, that folder's name included."""
    found = {}
    for root in [Path(path).resolve() for path in paths] or sorted(
        p for p in BUNDLED.iterdir() if p.is_dir()
    ):
        if not root.exists():
            raise InputError(f"there is no {root}")
        for path in sorted(root.rglob("*.hlo")) if root.is_dir() else [root]:
            name = path.relative_to(root.parent).with_suffix("").as_posix()
            found[name if found.get(name, path) == path else str(path.with_suffix(""))] = path
    return found


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob on the whole name or on its last parts."""
    return any(
        fnmatch.fnmatchcase(name, p) or fnmatch.fnmatchcase(name, f"*/{p}") for p in patterns
    )


def run_case(execute: Executor, opcodes: frozenset[str], named: tuple[str, Path]) -> Outcome | None:
    """None if the case uses none of the opcodes that were asked for."""
    outcome, started = Outcome(named[0], "pass"), time.perf_counter()
    try:
        case = load_case(named[1])
        verify(case.module)
        outcome = replace(
            outcome, opcodes=tuple(sorted({op.opcode for op in case.module.entry.walk()}))
        )
        if opcodes and opcodes.isdisjoint(outcome.opcodes):
            return None
        results = execute(case.module, case.device_args)
        for device, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
            arrays = [np.asarray(leaf) for leaf in flatten(result) if leaf is not None]
            for n, pair in enumerate(zip(arrays, expected, strict=True)):
                status, detail = compare(pair[0], pair[1], case.check)
                if status != "pass" and outcome.status != "fail":
                    outcome = replace(
                        outcome,
                        status=status,
                        detail=f"out{n}{f' on device {device}' * (len(results) > 1)}: {detail}",
                    )
    except (InputError, ParseError, VerifyError, LimitError, UnsupportedError) as error:
        outcome = replace(
            outcome,
            status="unsupported" if isinstance(error, UnsupportedError) else "invalid",
            detail=str(error),
        )
    except Exception as error:
        outcome = replace(
            outcome,
            status="fail",
            detail=str(error) if isinstance(error, HloError) else repr(error),
        )
    return replace(outcome, seconds=time.perf_counter() - started)


def run_cases(
    cases: dict[str, Path],
    execute: Executor,
    *,
    jobs: int = 1,
    opcodes: Iterable[str] = (),
    expected_failures: Sequence[str] = (),
    strict: bool = False,
) -> Iterator[Outcome]:
    """With several `jobs`, the executor must be picklable. With `strict`, close is not enough."""
    work = partial(run_case, execute, frozenset(opcodes))
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        outcomes = (
            pool.map(work, cases.items(), chunksize=4)
            if jobs > 1 and len(cases) > 8
            else map(work, cases.items())
        )
        for outcome in filter(None, outcomes):
            status = "fail" if strict and outcome.status == "close" else outcome.status
            if status != "invalid" and matches(outcome.name, expected_failures):
                status = "unexpected-pass" if status in ("pass", "close") else "expected-fail"
            yield replace(outcome, status=status)
    finally:
        pool.shutdown(cancel_futures=True)


def by_opcode(outcomes: Iterable[Outcome]) -> dict[str, Counter[str]]:
    table: dict[str, Counter[str]] = {}
    for outcome in outcomes:
        for opcode in outcome.opcodes:
            table.setdefault(opcode, Counter())[outcome.status] += 1
    return dict(sorted(table.items()))


_JUNIT_TAGS = {
    "fail": "failure",
    "unexpected-pass": "failure",
    "invalid": "error",
    "unsupported": "skipped",
    "expected-fail": "skipped",
}


def junit_xml(outcomes: Sequence[Outcome], suite: str) -> bytes:
    tags = Counter(_JUNIT_TAGS.get(outcome.status) for outcome in outcomes)
    counts = {
        "tests": len(outcomes),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
    }
    root = ElementTree.Element(
        "testsuite", {"name": suite, **{key: str(n) for key, n in counts.items()}}
    )
    for outcome in outcomes:
        folder, _, name = outcome.name.rpartition("/")
        case = ElementTree.SubElement(
            root,
            "testcase",
            classname=folder.replace("/", "."),
            name=name,
            time=f"{outcome.seconds:.3f}",
        )
        if outcome.status in _JUNIT_TAGS:
            printable = "".join(c if c.isprintable() else " " for c in outcome.detail)
            ElementTree.SubElement(
                case, _JUNIT_TAGS[outcome.status], message=f"{outcome.status}: {printable}"
            )
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
