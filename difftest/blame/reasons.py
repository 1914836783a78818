"""Says in words why an array has no proof, and what to try."""

from ..evidence.noise import with_precise_sums
from ..evidence.observation import Observation, ResultArray
from ..evidence.outcomes import Unknown
from ..oracle.check import Check

_RERUN = "try --strict, or other inputs"


def _of_step(check: Check, unknown: Unknown) -> str | None:
    if not unknown.op:
        return None
    step = f"{check.describe(unknown.op)}{unknown.inside}"
    match unknown.reason:
        case "wrong copy":
            return (
                f"a copy of the module that returns every value goes wrong at {step}, though this "
                "result does not show it; try a module that ends there"
            )
        case "beyond rounding":
            excess = f"honest rounding stays under {unknown.resolution:.1e}"
            if not 0 < unknown.resolution < unknown.error:
                excess = "honest rounding would not err in that pattern"
            return (
                f"{step} is off by {unknown.error:.1e}, where {excess}; only the worst case "
                "allows that. Look for a lower precision or lost terms there; try small whole "
                "numbers, on which sums are exact, or accept it with --rtol"
            )
        case "ill-conditioned":
            return (
                f"{step} amplifies the rounding of its operands too much to be judged; try inputs "
                "that are better conditioned, or --rtol"
            )
        case "unspecified":
            return (
                f"{step} has more than one right result on these inputs, and the reference took "
                "another; try inputs that avoid it, or a module that ends before it"
            )
    return None


def _of_whole(run: Observation, array: ResultArray, unknown: Unknown) -> str:
    match unknown.reason:
        case "not finite":
            return (
                "the reference is finite here, but rounding or flushing can make this result "
                "overflow; try inputs of a smaller range, and see `hlocheck numerics`"
            )
        case "wrong copy":
            return (
                "the same module goes wrong when it is widened to f32, though the rounding of "
                "this result hides whether it does too; check the module in f32"
            )
        case "differs from copy":
            return (
                "it is not what a copy of the module that returns every value gave, and it is "
                f"further from the exact result than different rounding explains; {_RERUN}"
            )
    lacks_room = run.expected.lacks_room
    lack = "gave another result" if run.has_steps else "could not be judged"
    copy = f"A copy that returns every value {lack}{': ' * bool(lacks_room)}{lacks_room}"
    noise = array.pick(run.expected.spreads(with_precise_sums(run.expected.profile))).noise
    if unknown.reason == "beyond rounding":
        how = "its error has a pattern that rounding does not make, such as a wrong row or scale"
        if unknown.error > unknown.resolution and noise:
            times = f"{unknown.error / noise:,.0f} times"
            how = f"it is {times} as far from the reference as honest rounding takes it"
        return f"{how}. {copy}; {_RERUN}"
    moves = f"moves it by {noise:.1e}" if 0 < noise < 1 else "can change it"
    return (
        f"rounding alone {moves}, or flips a choice that it depends on. {copy}. Try inputs that "
        "are better conditioned, a part of the module, or --rtol; `hlocheck numerics` shows where "
        "accuracy is lost"
    )


def reason_for(check: Check, array: ResultArray, unknown: Unknown) -> tuple[str, str]:
    """Return the keyword for `Output.reason`, and the explanation in words."""
    assert check.run
    is_plain = not unknown.op and unknown.reason in ("ill-conditioned", "beyond rounding")
    if (
        is_plain
        and check.expected.policy.thorough
        and (free := array.pick(check.expected.freedoms))
    ):
        unknown = Unknown("unspecified", op=free)
    return unknown.reason, _of_step(check, unknown) or _of_whole(check.run, array, unknown)
