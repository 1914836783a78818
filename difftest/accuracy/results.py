"""What `numerics` finds, and how it is put in words."""

from dataclasses import dataclass

from .choices import ChoiceKind
from .kinds import Kind

_MOST_NAMED, _LONGEST_SHAPE = 3, 40


def _named(names: tuple[str, ...]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)


@dataclass(frozen=True)
class Located:
    """An instruction, and where in the user's program it came from."""

    instruction: str
    source: str | None
    opcode: str
    shape: str

    @property
    def op(self) -> str:
        shape = "(…)" if len(self.shape) > _LONGEST_SHAPE and self.shape[0] == "(" else self.shape
        return f"%{self.instruction} = {shape} {self.opcode}"

    def __str__(self) -> str:
        return self.op + (f", from {self.source}" if self.source else "")


@dataclass(frozen=True)
class NonFiniteOrigin(Located):
    value: str
    index: tuple[int, ...]
    operands: tuple[str, ...]
    """The operands' values at that element, or their ranges if the op is not elementwise."""
    trips: tuple[tuple[str, int], ...]
    """Each loop around it with its trip, from 0, the outermost first."""
    device: int | None
    outputs: tuple[str, ...]
    """The names of the outputs that it reaches."""

    def __str__(self) -> str:
        where = "".join(f", on trip {trip} of %{loop}" for loop, trip in self.trips)
        where += "" if self.device is None else f", on device {self.device}"
        element = f"element {list(self.index)}" if self.index else "it"
        verb = "is already in the argument" if self.opcode == "parameter" else "is made by"
        made_from = f" = {self.opcode}({', '.join(self.operands)})" if self.operands else ""
        effect = "it spoils the result, though that stays finite"
        effect = f"it reaches {_named(self.outputs)}" if self.outputs else effect
        kind = "NaN" if "nan" in self.value else "infinity"
        return (
            f"the first {kind} {verb} {Located.__str__(self)}"
            f"\n  {element} is {self.value}{made_from}{where}"
            f"\n  {effect}"
        )


@dataclass(frozen=True)
class Loss(Located):
    kind: Kind
    share: float
    """The share of the result's error that it causes. All the shares add up to 1."""
    error: float
    """The error of its own result against the run in f64, relative and in the 2-norm."""
    magnifies: tuple[str, ...]
    """The instructions whose rounding a cancellation or a flipped comparison magnifies most."""
    constant: str = ""
    """For a constant that does not fit its type, what it becomes."""

    @property
    def detail(self) -> str:
        names = tuple(f"%{name}" for name in self.magnifies)
        return f"it magnifies the rounding of {', '.join(names)}" if names else self.constant


@dataclass(frozen=True)
class LoopError(Located):
    errors: tuple[float, ...]
    """After each trip, the worst relative error among the arrays that the trip changed."""


@dataclass(frozen=True)
class Hazard(Located):
    """An instruction at which a choice that the compiler may make changes the result wholly."""

    kind: ChoiceKind
    values: tuple[Located, ...]
    """The instructions whose results have to be pinned."""
    outputs: tuple[str, ...]
    effect: str
    """What happens to the first of those outputs."""
    occurs: bool
    """The run that was studied shows such a change."""
    remedy: str

    def __str__(self) -> str:
        values = [f"\n    {x}" for x in self.values[:_MOST_NAMED]]
        values += [f"\n    and {len(self.values) - _MOST_NAMED:,} more"] * (
            len(self.values) > _MOST_NAMED
        )
        if self.values[0].instruction == self.instruction:
            choice = (
                "flush subnormals to zero" if self.kind == "flushing" else "add in another order"
            )
            cause = f"the compiler may {choice} here"
        else:
            how = "summed in another order" if self.kind == "order of a sum" else "before rounding"
            cause = f"the compiler may let it read this value {how}:{''.join(values)}"
        others = f"; {_named(self.outputs[1:])} would change too" * bool(self.outputs[1:])
        return (
            f"hazard ({self.kind}) at {Located.__str__(self)}\n  {cause}"
            f"\n  {self.outputs[0]} then {self.effect}{others}"
            + "\n  this run shows such a change" * self.occurs
            + f"\n  {self.remedy}"
        )


@dataclass(frozen=True)
class OutputError:
    name: str
    shape: str
    error: float
    """The relative error in the 2-norm. For integers, it is the share that differ."""
    update_of: str | None
    """The parameter that it is a small change of. The error is then relative to that change."""
    nans: int
    infinities: int


@dataclass(frozen=True)
class Kept(Located):
    type: str


@dataclass(frozen=True)
class Advice:
    """The instructions to widen. Both errors are the worst output's, measured on the reference."""

    keep: tuple[Kept, ...]
    before: float
    after: float
    target: float

    @property
    def headline(self) -> str:
        if not self.keep:
            return f"no instruction in a wider type reduces the error of {self.before:.2g}"
        types = " and ".join(dict.fromkeys(x.type for x in self.keep))
        these = (
            "this instruction" if len(self.keep) == 1 else f"these {len(self.keep)} instructions"
        )
        change = f"the error goes from {self.before:.2g} to {self.after:.2g}"
        if self.after <= self.target:
            return f"with {these} in {types}, {change}, under the target of {self.target:.2g}"
        return f"even with {these} in {types}, {change}, over the target of {self.target:.2g}"

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *map(str, self.keep)])
