"""Puts the two questions to one real result of the candidate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...ir import HloError
from ...ir.library.kernels import KERNEL_TARGETS
from ...ir.ops.external import is_python_callback
from ...ir.types import BF16, F16, F32, F64, ElementType, element_type
from ...ref.numerics import Array, convert, type_of
from ..bounds import Profile
from ..bounds.interval import is_inexact, unit_roundoff
from ..evidence.policy import Policy
from ..frontends.trees import as_numpy, leaves_by_path
from ..oracle.verdict import Verdict
from .accuracy import (
    CalledValues,
    ExactValues,
    TracedValues,
    error_against,
    weigh_nonfinite,
    weigh_result,
)
from .divergence import ProgramPlace, first_difference, first_loss
from .frameworks import Arguments, is_float_array, weight_types
from .nearness import ROUNDING_RMS, Nearness, as_f64, difference
from .reporting import ArrayFinding, Comparison, concluded, errors_line, worst
from .sameness import ProgramPair
from .second_look import float_arguments, is_same_program, lasting_gaps, narrow_type
from .shaking import coarser, room
from .sides import ComparedSide
from .widened import WideProgram

_STABLE = 3
"""A traced candidate may have this multiple of the plain formula's noise in its types."""
_STABLE_IF_NARROW = 2.2
"""In 16 bits, a sum that is rounded after each of 30 tiles has less than three times the noise."""
_STABLE_IF_CALLED = 1.5
"""In 16 bits, the noise of a plain function with no trace is overestimated."""
_UNSTABLE = 16
_FEWEST_TO_SHOW_A_TYPE = 16


def _widened(side: ComparedSide, profile: Profile) -> tuple[WideProgram | None, str]:
    """The program, or why there is none."""
    if side.program is None or side.program.args is None:
        return None, side.untraced
    if side.program.holds_computed_floats:
        return None, "it computes with floats that Python has read from its tensors"
    if any(map(is_python_callback, side.program.module.entry.walk())):
        return None, "it calls back into Python"
    try:
        return WideProgram(side.program.module, side.program.args, profile), ""
    except HloError as error:
        return None, str(error)


def _hidden_type(x: Array) -> ElementType | None:
    """A narrower type that holds every value of an array, if that cannot be chance."""
    if not is_inexact(type_of(x)):
        return BF16  # Integers do not show which floats chose them.
    if not type_of(x).is_float or np.unique(x[x % 1 != 0]).size < _FEWEST_TO_SHOW_A_TYPE:
        return None
    narrower = (t for t in (BF16, F16, F32) if t.bits < type_of(x).bits)
    return next((t for t in narrower if (convert(x, t) == x).all()), None)


class Weighing:
    """`order` has the position of the candidate's result for each of the plain program's."""

    def __init__(
        self,
        candidate: ComparedSide,
        plain: ComparedSide,
        order: Sequence[int],
        given: Arguments,
        profile: Profile,
        seen_type: ElementType | None = None,
    ) -> None:
        self._seen_type = seen_type or F64
        self.candidate, self.plain, self.order = candidate, plain, order
        self._narrow, arrays = narrow_type(given), float_arguments(given)
        self._are_finite = not any(np.isnan(x).any() for x in arrays)
        (own, self._untraced), (theirs, _) = _widened(candidate, profile), _widened(plain, profile)
        for program, other in (own, theirs), (theirs, own):
            if program:
                program.refine([*arrays, *(other.inputs.values() if other else ())])
        self._traces = own, theirs
        ops = candidate.program.module.entry.walk() if candidate.program else ()
        self._has_kernel = any(x.attr("custom_call_target") in KERNEL_TARGETS for x in ops)
        self._own = own and TracedValues(own)
        self._pair = ProgramPair(own, theirs, order) if own and theirs else None
        self.values: ExactValues = TracedValues(theirs) if theirs else CalledValues(plain)

    @cached_property
    def _plain_results(self) -> list[Array] | None:
        results, program = self.plain.results, self.plain.program
        if results is None and program and program.args is not None:
            with suppress(HloError):
                results = program.calls[0].run(program.args)[0]
        return results and list(map(np.asarray, results))

    @cached_property
    def _plain_errors(self) -> list[float | None]:
        pairs = zip(self._plain_results or (), self.values.exact, strict=False)
        errors: list[float | None] = [error_against(x, y) for x, y in pairs]
        return errors or [None] * len(self.order)

    @cached_property
    def _sameness(self) -> list[Nearness] | None:
        """The sameness of the two runs in f64, or None if the candidate has no such run."""
        if self._own is None:
            return None
        own, truths = [self._own.exact[n] for n in self.order], self.values.exact
        if self._pair:
            found = self._pair.sameness()
        elif isinstance(self.values, CalledValues) and self.values.is_wide:
            # The plain function's constants cannot be seen, and may have been rounded to f32.
            rounded = TracedValues(self._own.program, rounds_ops=False)
            found = [
                weigh_result(x, rounded, n, F32, F32, truth)
                for x, n, truth in zip(own, self.order, truths, strict=True)
            ]
        else:
            return None
        odd = (weigh_nonfinite(x, y, self._are_finite) for x, y in zip(own, truths, strict=True))
        return [_worse(x, y) for x, y in zip(found, odd, strict=True)]

    @cached_property
    def _is_integral(self) -> bool:
        """Say whether the plain program has no floats, so that no rounding is any part of it."""
        ops = self._traces[1].ops if self._traces[1] else None
        shapes = (x for op in ops or () for x in op.shape.leaves() if x.is_array)
        return bool(ops) and not any(is_inexact(x.type) for x in shapes)

    def _visible_type(self, actual: Array) -> ElementType:
        """Without a trace, only the types of the arguments, weights and result are known."""
        arrays = [x for x in leaves_by_path(self.candidate.given).values() if is_float_array(x)]
        dtypes = [*(as_numpy(x).dtype for x in arrays), *weight_types(self.candidate.function)]
        types = [x.component for x in map(element_type, [*dtypes, actual.dtype]) if is_inexact(x)]
        return max([self._seen_type, *(x for x in types if x.bits >= 16)], key=unit_roundoff)

    @np.errstate(all="ignore")
    def _as_opaque(self, actual: Array, n: int) -> Nearness:
        floor = self._visible_type(actual)
        if self._own:
            floor = coarser(floor, self._own.program.coarsest_types[self.order[n]])
        found = weigh_result(actual, self.values, n, floor, floor)
        if found.verdict != "fail":
            return found
        hidden = _hidden_type(actual)
        if hidden and weigh_result(actual, self.values, n, hidden, hidden).verdict != "fail":
            return found._replace(verdict="inconclusive", reason="narrower type")
        return found

    def _stability(self, actual: Array, n: int, coarsest: ElementType) -> Nearness | None:
        """Return a finding only if the candidate's formula loses far more than the plain one."""
        truth, unit = self.values.exact[n], unit_roundoff(coarsest)
        error = error_against(actual, truth)
        if not is_inexact(type_of(truth)) or error <= room(coarsest):
            return None
        found = weigh_result(actual, self.values, n, coarsest, coarsest)
        guess = 4 if isinstance(self.values, CalledValues) and coarsest.bits >= 32 else 1
        ratio = (
            found.error
            / max(found.noise * guess, ROUNDING_RMS * unit)
            / (1 + 2 / np.sqrt(actual.size))
        )
        narrow = _STABLE_IF_CALLED if isinstance(self.values, CalledValues) else _STABLE_IF_NARROW
        if found.verdict == "pass" or ratio <= (narrow if coarsest.bits < 32 else _STABLE):
            return None
        is_lost = ratio > _UNSTABLE or (found.error > np.sqrt(unit) / 4 and ratio > 2 * _STABLE)
        verdict = "fail" if is_lost else "inconclusive"
        return found._replace(verdict=verdict, reason="beyond rounding")

    def _finding(self, n: int, actual: Array, nearness: Nearness, **more: Any) -> ArrayFinding:
        truth = self.values.exact[n]
        error = error_against(actual, truth)
        if nearness.verdict == "pass" and error >= 1:  # It is rounding residue.
            error = nearness.error
        return ArrayFinding(self.plain.names[n], nearness, actual, truth, error, **more)

    def _with_nonfinite(self, n: int, actual: Array, weigh: Callable[[], Nearness]) -> ArrayFinding:
        is_exact = self._is_integral and not is_inexact(type_of(actual))
        if is_exact and (wrong := difference(actual, self.values.exact[n]) != 0).any():
            return self._finding(n, actual, Nearness("fail", wrong.mean(), 0.0, wrong=wrong))
        odd = weigh_nonfinite(actual, self.values.exact[n], self._are_finite)
        if odd and odd.verdict == "fail" and self._plain_is_as_odd(n, actual):
            odd = odd._replace(verdict="inconclusive")
        return self._finding(
            n, actual, odd if odd and odd.verdict == "fail" else _worse(weigh(), odd)
        )

    def _plain_is_as_odd(self, n: int, actual: Array) -> bool:
        """Say whether the plain program overflows in its types wherever the candidate does."""
        if self._plain_results is None or self._plain_results[n].shape != actual.shape:
            return False
        own, theirs = as_f64(actual), as_f64(self._plain_results[n])
        is_new = ~np.isfinite(own) & np.isfinite(as_f64(self.values.exact[n]))
        return bool(
            is_new.any() and own.shape == theirs.shape and not np.isfinite(theirs[is_new]).any()
        )

    def _conclude(self, blank: Comparison, findings: list[ArrayFinding], *lines: str) -> Comparison:
        arrays = (y for x in findings for y in (x.actual, x.truth))
        if all(is_inexact(type_of(x)) and not as_f64(x).any() for x in arrays):
            empty = Nearness("inconclusive", 0.0, 1.0, reason="unexercised")
            findings = [x._replace(nearness=empty) for x in findings]
        reasons = {x.nearness.reason for x in findings if x.nearness.verdict == "inconclusive"}
        advice = [text for reason, text in _ADVICE.items() if reason in reasons]
        blank = replace(blank, plain_errors=tuple(self._plain_errors))
        return concluded(
            blank, findings, *lines, *advice, errors_line(findings, self._plain_errors)
        )

    def within_tolerance(
        self, blank: Comparison, results: list[Array], policy: Policy
    ) -> Comparison:
        def weigh(actual: Array, truth: Array) -> Nearness:
            sizes = np.abs(np.nan_to_num(as_f64(truth), posinf=0, neginf=0))
            rtol, apart = policy.rtol or 0, np.abs(difference(actual, truth))
            # A purely relative tolerance could not be met near a zero of the function.
            usual = (
                min(np.sqrt(np.mean(sizes**2)), 4 * np.percentile(sizes, 75)) if sizes.size else 0
            )
            atol = rtol * usual if policy.atol is None else policy.atol
            wrong = apart > (atol + rtol * sizes) * is_inexact(type_of(truth))
            return Nearness("fail" if wrong.any() else "pass", 0.0, rtol, wrong=wrong)

        findings = [
            self._with_nonfinite(n, x, partial(weigh, x, self.values.exact[n]))._replace(
                evidence="tolerance"
            )
            for n, x in enumerate(results)
        ]
        return self._conclude(replace(blank, tier="tolerance"), findings)

    def opaque(self, blank: Comparison, results: list[Array], why: str = "") -> Comparison:
        findings = [
            self._with_nonfinite(n, x, partial(self._as_opaque, x, n))
            for n, x in enumerate(results)
        ]
        line = (
            f"only the candidate's result was judged, and not its function: {why or self._untraced}"
        )
        return self._conclude(replace(blank, tier="statistical"), findings, line)

    def _different(
        self, blank: Comparison, results: list[Array], same: list[Nearness]
    ) -> Comparison:
        assert self._own is not None
        findings = [
            self._finding(n, x, same[n], shown=self._own.exact[self.order[n]])
            for n, x in enumerate(results)
        ]
        first = next(n for n, x in enumerate(same) if x.verdict == "fail")
        places = (
            first_difference(self._pair, first, same[first].error) if self._pair else [None, None]
        )
        lines = [
            f"they are different functions: run in f64, they differ by {same[first].error:.2g}"
        ]
        if any(places):
            own, theirs = (x or "an argument, returned as it is" for x in places)
            lines += ["they first differ at", f"  candidate: {own}", f"  plain: {theirs}"]
        blank = replace(_blamed(blank, places[0]), plain_source=places[1] and places[1].source)
        return self._conclude(replace(blank, same_function=False), findings, *lines)

    def looked_at_again(
        self,
        verdict: Comparison,
        blank: Comparison,
        results: list[Array],
        retraced: Callable[[], "Weighing | None"],
        may_call: bool,
    ) -> Comparison:
        """Let f32 show what 16 bits may have hidden. `retraced` has the arguments in f32."""
        if verdict.verdict not in ("pass", "inconclusive") or self._narrow is None:
            return verdict
        if self._pair:
            # Without fitted constants, the first look was already as sharp as it can be.
            wide = retraced() if self._pair.fit else None
            found = wide._different_from(self, blank, results) if wide else None
            return verdict if found is None else found
        sides = self.candidate, self.plain, self.order
        gaps = lasting_gaps(*sides, results, self._narrow, self._traces) if may_call else {}
        if not gaps:
            return verdict
        findings = [
            ArrayFinding(
                x.name, Nearness(x.verdict, x.error, x.resolution, 0, x.reason), got, exact, x.error
            )
            for x, got, exact in zip(verdict.outputs, results, self.values.exact, strict=True)
        ]
        for n, gap in gaps.items():
            findings[n] = findings[n]._replace(nearness=gap.nearness, shown=gap.own)
        is_clear = any(x.nearness.verdict == "fail" for x in gaps.values())
        lines = [
            f"they {'are' if is_clear else 'may be'} different functions: called in f32, they "
            f"differ by {max(x.nearness.error for x in gaps.values()):.2g}, and nearby arguments "
            "give the same difference",
            "a constant that one of them holds in 16 bits could also explain that" * (not is_clear),
            errors_line(findings, self._plain_errors),
        ]
        known = {"plain_errors": verdict.plain_errors, "same_function": False if is_clear else None}
        return concluded(replace(blank, tier="statistical", **known), findings, *lines)

    def _different_from(
        self, narrow: "Weighing", blank: Comparison, results: list[Array]
    ) -> Comparison | None:
        """A failure, if these traces in f32 differ and each stands for one of `narrow`'s."""
        if not (self._pair and narrow._pair):
            return None
        pairs = list(zip(self._pair.programs, narrow._pair.programs, strict=True))
        for program, original in pairs:
            program.coarsen(original.inputs.values())
        self._pair = ProgramPair(pairs[0][0], pairs[1][0], self.order)
        same = self._sameness or []
        if worst([x.verdict for x in same]) != "fail":
            return None
        if not all(is_same_program(*x) for x in pairs):
            return None
        self._plain_results = narrow._plain_results
        found = self._different(blank, results, same)
        note = "their constants were taken from traces in f32, since 16 bits hide this difference"
        return replace(found, message=f"{found.message}\n{note}")

    def judged(
        self, blank: Comparison, results: list[Array], judge: Callable[[], Verdict] | None
    ) -> Comparison:
        """`judge` gives the verdict on the candidate's own run. It is None if the run only
        resembles the trace, as that of eager PyTorch does.
        """
        if self._own is None:
            return self.opaque(blank, results)
        own, types = self._own, self._own.program.coarsest_types
        near = [
            weigh_result(x, own, n, F64, types[n]) for x, n in zip(results, self.order, strict=True)
        ]
        if judge is None and any(x.verdict == "fail" for x in near):
            return self.opaque(blank, results, "its result is not that of its trace")
        same = self._sameness
        if same and worst([x.verdict for x in same]) == "fail":
            return self._different(blank, results, same)
        if same is None:
            return self.opaque(blank, results, "the plain function does not compute in f64")
        if judge and worst([x.verdict for x in near]) != "pass":
            verdict = judge()
            if verdict.verdict in ("fail", "unsupported"):
                line = (
                    "they are the same function, but the candidate's run is wrong for its own ops"
                )
                message = "\n".join([line, verdict.message])
                return Comparison(**{**vars(verdict), "message": message}, same_function=True)
            if verdict:
                near = [x._replace(verdict="pass", reason=None) for x in near]
            else:
                near = [
                    x._replace(verdict="inconclusive") if x.verdict == "fail" else x for x in near
                ]

        def weigh(n: int) -> Nearness:
            lost = self._stability(results[n], n, types[self.order[n]])
            # A kernel chooses its own accumulators, so its narrow sums are not the user's formula.
            plainly = self._as_opaque(results[n], n) if self._has_kernel else None
            return _worse(lost or _worse(near[n], same[n]), plainly)

        findings = [self._with_nonfinite(n, x, partial(weigh, n)) for n, x in enumerate(results)]
        is_same = all(x.verdict == "pass" for x in same)
        lines = ["they are the same function: run in f64, they agree"] * is_same
        if failed := [x for x in findings if x.nearness.verdict == "fail"]:
            place = first_loss(own.program, min(failed[0].error, 1))
            lines.append(
                "the candidate loses far more accuracy than the plain formula does in its types"
            )
            lines += [f"the loss first shows at {place}"] if place else []
            blank = _blamed(blank, place)
        return self._conclude(replace(blank, same_function=is_same or None), findings, *lines)


_ADVICE = {
    "not finite": "NaNs and infinities are no evidence; try arguments on which both are finite",
    "unexercised": "both give nothing but zeros, which is no evidence; try other arguments",
    "ill-conditioned": "rounding alone could explain a large error here; try a wider float type",
    "beyond rounding": "the error is somewhat more than honest rounding usually gives",
    "narrower type": (
        "the result is right only if the candidate computes in a narrower float type than its "
        "arguments and results show; if it does, give it arguments of that type"
    ),
}


def _worse(found: Nearness, other: Nearness | None) -> Nearness:
    return other if other and worst([found.verdict, other.verdict]) != found.verdict else found


def _blamed(blank: Comparison, place: ProgramPlace | None) -> Comparison:
    return replace(blank, culprit=place.op.name, source=place.source) if place else blank
