"""Runs the same program in f32 on the same backend, where a structural fault is plain."""

from dataclasses import replace
from typing import Any

import numpy as np

from ....ir import HloError
from ....ir.types import BF16, F16, F32
from ....ref.numerics import Array, native, widest
from ...process.progress import doing
from ...transform.retyping import retyped
from ...transform.runs import Run
from ..compare import far_mismatch
from ..expectation import Expectation
from ..measures import error_of
from ..noise import WORST_CASE_GAIN
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Refuted, Unknown
from ..running import NoResult, run_backend

_NEGLIGIBLE = 1e-4
"""The narrow result could not show a smaller error than this."""


def _wide_run(run: Observation) -> tuple[Expectation, list[Any]] | None:
    given = run.expected
    types = {leaf.type for op in given.module.entry.walk() for leaf in op.shape.leaves()}
    if run.subject is not given.module or given.is_large or not types & {BF16, F16}:
        return None
    doing("running the module in f32")
    try:
        wide = Run(given.module, given.device_args)
        for narrow in BF16, F16:
            wide = retyped(wide, narrow, F32)
        policy = replace(given.policy, strict=False)
        expected = Expectation(wide.module, wide.device_args, run.backend.profile, policy)
        expected.reference  # noqa: B018 - a loop may never end in the other type
        results = run_backend(run.backend, wide.module, wide.device_args)
    except HloError:
        return None
    return None if isinstance(results, NoResult) else (expected, results)


def _finite(x: Array) -> Array:
    return np.nan_to_num(widest(native(x)), nan=0, posinf=0, neginf=0)


def by_wider_type(run: Observation, array: ResultArray) -> Outcome:
    """The wide run refutes the array only if the array has the same error in it."""
    if "wider" not in run.memo:
        run.memo["wider"] = _wide_run(run)
    if not run.memo["wider"]:
        return Unknown()
    expected, results = run.memo["wider"]
    wide, right = (np.asarray(array.within(x)) for x in (results, expected.reference))
    if not wide.shape == right.shape == array.actual.shape or error_of(wide, right) < _NEGLIGIBLE:
        return Unknown()
    wrong = array.pick(expected.spreads(expected.profile, WORST_CASE_GAIN)).far_out(wide)
    if not wrong.any() or array.pick(expected.freedoms):
        return Unknown()
    fault, error = _finite(wide) - _finite(right), _finite(array.actual) - _finite(array.reference)
    with np.errstate(all="ignore"):
        share = np.vdot(fault, error).real / np.vdot(fault, fault).real
    if not 0.7 < share < 1.3:
        return Unknown("wrong copy", is_adverse=True)
    name = f"{run.expected.names[array.number]}, with the module widened to f32"
    return Refuted("statistical", (far_mismatch(name, wide, right, wrong),))
