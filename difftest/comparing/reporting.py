"""What a comparison comes to, and how it is worded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...ir.types import element_type
from ...ref.numerics import Array, native
from ..evidence.compare import Mismatch, pattern_of
from ..oracle.verdict import Output, Verdict
from .nearness import Nearness

_WORST_FIRST = ("fail", "inconclusive", "pass")
_MOST_MISMATCHES = 4
_Kind = TypeVar("_Kind", bound=Verdict)


@dataclass(frozen=True)
class Comparison(Verdict):
    """The verdict of `compare`. Each of `outputs` has the candidate's error against f64."""

    same_function: bool | None = None
    """Whether the two agree when both run in f64. It is None if that was not settled."""
    plain_errors: tuple[float | None, ...] = ()
    """The plain program's own error against f64, for each of `outputs`."""
    plain_source: str | None = None
    """The plain program's line at the first difference. `source` is the candidate's."""


class ArrayFinding(NamedTuple):
    name: str
    nearness: Nearness
    actual: Array
    truth: Array
    error: float
    """The error of the real result, even where `nearness` is about the run in f64."""
    evidence: str = "rounding"
    shown: Array | None = None
    """The values that were weighed, if they are not the real result's."""


def worst(verdicts: Sequence[str]) -> Any:
    return min(verdicts, key=_WORST_FIRST.index, default="pass")


def shape_text(x: Array) -> str:
    return f"{element_type(x.dtype)}[{','.join(map(str, x.shape))}]"


@np.errstate(all="ignore")
def _mismatch(found: ArrayFinding) -> Mismatch:
    actual, truth = (
        native(found.actual if found.shown is None else found.shown),
        native(found.truth),
    )
    wrong = np.ones(truth.shape, bool) if found.nearness.wrong is None else found.nearness.wrong
    wrong = np.asarray(wrong.any(-1) if wrong.ndim > truth.ndim else wrong)
    apart = np.nan_to_num(np.abs(actual * 1.0 - truth), nan=np.inf)
    flat = np.argsort(np.where(wrong, -apart, 1), axis=None)[: min(3, int(wrong.sum()))]
    lines = tuple(
        f"{list(map(int, at))}: got {actual[at]}, where the plain program in f64 has {truth[at]}"
        for at in (np.unravel_index(n, wrong.shape) for n in flat)
    )
    return Mismatch(found.name, int(wrong.sum()), wrong.size, lines, pattern_of(wrong))


def _output(found: ArrayFinding) -> Output:
    verdict, _, resolution, _, reason, _ = found.nearness
    evidence = found.evidence if found.error else "equal"
    why = (evidence, None) if verdict == "pass" else (None, reason if verdict != "fail" else None)
    return Output(found.name, shape_text(found.actual), verdict, found.error, resolution, *why)


def concluded(blank: _Kind, findings: Sequence[ArrayFinding], *lines: str) -> _Kind:
    verdict = worst([x.nearness.verdict for x in findings])
    failed = [x for x in findings if x.nearness.verdict == "fail"]
    return replace(
        blank,
        verdict=verdict,
        failure="wrong result" if failed else None,
        mismatches=tuple(map(_mismatch, failed[:_MOST_MISMATCHES])),
        outputs=tuple(map(_output, findings)),
        message="\n".join(filter(None, [*lines, blank.message])),
    )


def errors_line(findings: Sequence[ArrayFinding], plain: Sequence[float | None]) -> str:
    """Rounding residue, whose relative error means nothing, is left out."""
    rows = [(x.error, y) for x, y in zip(findings, plain, strict=True) if not (y and y >= 1)]
    if not rows:
        return ""
    known = [y for _, y in rows if y is not None]
    most = "at most " * (len(rows) > 1)
    theirs = f", and the plain program's is {most}{max(known):.2g}" if known else ""
    return f"against f64, the candidate's error is {most}{max(x for x, _ in rows):.2g}{theirs}"
