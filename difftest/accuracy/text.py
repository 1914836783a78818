"""Sets the findings of `numerics` out as text."""

from collections.abc import Sequence
from typing import NamedTuple

from ..evidence.nonfinite import NonFinite
from .kinds import MEANINGS
from .results import Advice, Hazard, LoopError, Loss, NonFiniteOrigin, OutputError

MOST_ROWS = 10
_MOST_LOOPS, _TRIPS_SHOWN = 3, 8


class Findings(NamedTuple):
    name: str
    computed_by: str
    first_nonfinite: NonFiniteOrigin | None
    outputs: Sequence[OutputError]
    losses: Sequence[Loss]
    loops: Sequence[LoopError]
    hazards: Sequence[Hazard]
    target: float
    advice: Advice | None
    notes: Sequence[str]

    @property
    def about_non_finite(self) -> str:
        if self.first_nonfinite:
            return str(self.first_nonfinite)
        if any(x.nans or x.infinities for x in self.outputs):
            return "the result is not all finite, but no instruction was seen to cause that"
        return "no NaN or infinity reaches the result"

    @property
    def about_advice(self) -> str:
        if self.advice:
            return str(self.advice)
        if any(x.error > self.target for x in self.outputs):
            return (
                f"as written, the program is within {self.target:.2g}, "
                "so the rest of the error comes from how it was compiled"
            )
        if self.first_nonfinite:
            return "a run in f64 is not finite either, so a wider type would not help"
        return f"every error is under the target of {self.target:.2g}"

    @property
    def worst_loops(self) -> list[LoopError]:
        loops = [x for x in self.loops if any(x.errors)]
        return sorted(loops, key=lambda x: -max(x.errors))[:_MOST_LOOPS]

    def worst_outputs(self, most: int) -> list[OutputError]:
        worst = sorted(self.outputs, key=lambda x: (not (x.nans or x.infinities), -x.error))[:most]
        return [x for x in self.outputs if x in worst]


def output_remark(x: OutputError) -> str:
    remarks = [
        f"of its change from %{x.update_of}" if x.update_of else "",
        f"holds {found}" if (found := NonFinite(x.nans, x.infinities)) else "",
    ]
    return "; ".join(filter(None, remarks))


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _rest(count: int, what: str) -> list[str]:
    return [f"  and {count:,} more {what}"] * (count > 0)


def _trips(loop: LoopError) -> list[str]:
    """Show trips that are spread evenly over the loop, and the worst one."""
    errors, last = loop.errors, len(loop.errors) - 1
    spread = {round(last * n / (_TRIPS_SHOWN - 1)) for n in range(_TRIPS_SHOWN)}
    trips = sorted(spread | {errors.index(max(errors))})
    rows = [["trip", *map(str, trips)], ["error", *(f"{errors[n]:.2g}" for n in trips)]]
    return ["", f"error after each of the {len(errors):,} trips of {loop}:", *_columns(rows)]


def plain(found: Findings) -> str:
    outputs, losses = found.worst_outputs(MOST_ROWS), found.losses[:MOST_ROWS]
    lines = [found.about_non_finite, "", f"error of {found.computed_by} against a run in f64:"]
    lines += _columns([(x.name, x.shape, f"{x.error:.2g}", output_remark(x)) for x in outputs])
    lines += _rest(len(found.outputs) - len(outputs), "arrays, none worse")
    if losses:
        rows = [(f"{x.share:.1%}", x.kind, f"{x.error:.2g}", x.op, x.source or "") for x in losses]
        lines += ["", *_columns([("share", "kind", "error", "instruction", "source"), *rows])]
        lines += _rest(len(found.losses) - len(losses), "instructions")
        if (worst := losses[0]).kind != "rounding":
            detail = f"; {worst.detail}" * bool(worst.detail)
            lines += ["", f"%{worst.instruction}: {MEANINGS[worst.kind]}{detail}"]
    lines += [line for loop in found.worst_loops for line in _trips(loop)]
    lines += [line for hazard in found.hazards for line in ("", str(hazard))]
    return "\n".join([*lines, "", found.about_advice, *(f"note: {x}" for x in found.notes)])
