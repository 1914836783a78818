"""Judges an eager call, which computes what its export does but rounds in other places."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import HloError
from ...ir.types import F64
from ...ir.values import flatten
from ..bounds.profile import profile_named
from ..frontends.program import TracedProgram
from ..judging import Judgement
from ..oracle.verdict import Verdict
from .accuracy import TracedValues, error_against, weigh_nonfinite, weigh_result
from .reporting import ArrayFinding, concluded, worst
from .widened import WideProgram


def reconsidered(program: TracedProgram, found: Judgement) -> Verdict:
    """The judge's bounds hold for the export's own ops, and so not for a kernel that fuses them.

    A result that they do not admit is still right if it is as accurate as the export's types allow.
    """
    verdict, _, results = found
    is_in_doubt = verdict.verdict == "inconclusive" or verdict.failure == "wrong result"
    if not (is_in_doubt and results and program.calls[0].caveat and program.args is not None):
        return verdict
    arrays = [np.asarray(x) for x in flatten(results[0]) if x is not None]
    try:
        wide = WideProgram(program.module, program.args, profile_named(program.calls[0].profile))
        values = TracedValues(wide)
        if [x.shape for x in arrays] != [x.shape for x in values.exact]:
            return verdict
    except HloError:
        return verdict
    rows, findings = {x.name: x for x in verdict.outputs}, []
    for n, (name, x, truth) in enumerate(zip(program.names, arrays, values.exact, strict=True)):
        if name not in rows or rows[name].verdict != "pass":
            near = weigh_nonfinite(x, truth, False)
            near = near or weigh_result(x, values, n, F64, wide.coarsest_types[n])
            findings.append(
                ArrayFinding(name, near, x, truth, min(error_against(x, truth), near.error))
            )
    outcome = worst([x.nearness.verdict for x in findings])
    if outcome == "fail" or outcome == verdict.verdict:
        return verdict
    facts: dict[str, Any] = {
        "origin": verdict.origin,
        "judged": verdict.judged,
        "tier": "statistical",
    }
    notes = [program.calls[0].caveat * (outcome != "pass"), *program.notes]
    second = concluded(Verdict("pass", verdict.backend, verdict.device, **facts), findings, *notes)
    rows |= {x.name: x for x in second.outputs}
    return replace(second, outputs=tuple(rows[name] for name in program.names))
