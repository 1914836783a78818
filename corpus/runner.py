"""Runs folders of cases on an executor."""

import fnmatch
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from ..ir.outputs import FilePath, protect_input
from ..ir.values import flatten
from .case import Case, load_case
from .checks import compare

Executor = Callable[[Module, Sequence[Sequence[Any]]], Sequence[Any]]
"""Gives one result for each device's arguments."""

Objection = Callable[[Case, Sequence[Any]], str]
"""Says why results that miss a case's check are wrong, or nothing if rounding explains them."""

BUNDLED = Path(__file__).with_name("cases")


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    """pass, close, fail, unsupported, invalid (a bad case), expected-fail or unexpected-pass."""
    detail: str = ""
    opcodes: tuple[str, ...] = ()
    seconds: float = 0.0
    typed_opcodes: tuple[tuple[str, str], ...] = ()
    """Each opcode with each element type that it works on."""


def find_cases(paths: FilePath | Iterable[FilePath] = ()) -> dict[str, Path]:
    """Map each case's name to its module. A name is the path from the given folder's parent."""
    found, paths = {}, [paths] if isinstance(paths, str | os.PathLike) else paths
    for root in [Path(path).resolve() for path in paths] or sorted(
        p for p in BUNDLED.iterdir() if p.is_dir()
    ):
        if not root.exists():
            raise InputError(f"there is no {root}")
        files = sorted(root.rglob("*.hlo")) if root.is_dir() else [root]
        if not files:
            raise InputError(f"there is no case in {root}")
        for path in files:
            name = path.relative_to(root.parent).with_suffix("").as_posix()
            found[name if found.get(name, path) == path else str(path.with_suffix(""))] = path
            protect_input(path, path.with_suffix(".npz"))
    return found


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob on the whole name or on its last parts."""
    return any(
        fnmatch.fnmatchcase(name, p) or fnmatch.fnmatchcase(name, f"*/{p}") for p in patterns
    )


def _worst_difference(case: Case, results: Sequence[Any]) -> tuple[str, str]:
    worst = "pass", ""
    for device, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
        arrays = [np.asarray(leaf) for leaf in flatten(result) if leaf is not None]
        for n, (got, want) in enumerate(zip(arrays, expected, strict=True)):
            status, detail = compare(got, want, case.check)
            if status != "pass":
                worst = status, f"out{n}{f' on device {device}' * (len(results) > 1)}: {detail}"
            if status == "fail":
                return worst
    return worst


def _typed_opcodes(module: Module) -> Iterator[tuple[str, str]]:
    for op in module.entry.walk():
        leaves = (leaf for x in (op, *op.operands[:1]) for leaf in x.shape.leaves())
        names = {leaf.type.name for leaf in leaves if leaf.type.is_array}
        is_predicated = op.opcode in ("compare", "select", "conditional", "is-finite")
        names = (is_predicated and names - {"pred"}) or names or {"token"}
        yield from ((op.opcode, name) for name in names)


def run_case(
    execute: Executor,
    opcodes: frozenset[str],
    named: tuple[str, Path],
    objection: Objection | None = None,
) -> Outcome | None:
    """Return None if the case uses none of the opcodes. Only an `objection` can give `close`."""
    (name, path), used, typed, started = named, (), (), time.perf_counter()
    reason = ""
    try:
        case = load_case(path)
        verify(case.module)
        used = tuple(sorted({op.opcode for op in case.module.entry.walk()}))
        if opcodes and opcodes.isdisjoint(used):
            return None
        typed = tuple(sorted(set(_typed_opcodes(case.module))))
        results = execute(case.module, case.device_args)
        status, detail = _worst_difference(case, results)
        if status == "miss" and objection and not (reason := objection(case, results)):
            status = "close"
        elif status == "miss":
            status, detail = "fail", f"{detail}; {reason}" if reason else detail
    except UnsupportedError as error:
        status, detail = "unsupported", str(error)
    except (InputError, ParseError, VerifyError, LimitError) as error:
        status, detail = "invalid", str(error)
    except Exception as error:
        status, detail = "fail", str(error) if isinstance(error, HloError) else repr(error)
    return Outcome(name, status, detail, used, time.perf_counter() - started, typed)


def as_reported(outcome: Outcome, expected_failures: Sequence[str], strict: bool) -> Outcome:
    """Apply the list of expected failures. With `strict`, a case that is only close fails."""
    status = "fail" if strict and outcome.status == "close" else outcome.status
    if status != "invalid" and matches(outcome.name, expected_failures):
        status = "unexpected-pass" if status in ("pass", "close") else "expected-fail"
    return replace(outcome, status=status)


def run_cases(
    cases: dict[str, Path],
    execute: Executor,
    *,
    opcodes: Iterable[str] = (),
    expected_failures: Sequence[str] = (),
) -> Iterator[Outcome]:
    """Run cases in this process. Each is held to its own check, so none is `close`."""
    for outcome in map(partial(run_case, execute, frozenset(opcodes)), cases.items()):
        if outcome:
            yield as_reported(outcome, expected_failures, strict=True)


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


def junit_suites(suites: Mapping[str, Sequence[Outcome]]) -> bytes:
    root = ElementTree.Element("testsuites")
    root.extend(_suite(outcomes, name) for name, outcomes in suites.items())
    return ElementTree.tostring(root if len(root) > 1 else root[0], "utf-8", xml_declaration=True)


def _suite(outcomes: Sequence[Outcome], suite: str) -> ElementTree.Element:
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
    return root
