"""What the simulator reports."""

from typing import NamedTuple


class PtxSource(NamedTuple):
    """The line that an instruction was compiled from, as its `.loc` directive gives it."""

    file: str
    line: int
    inlined_at: "PtxSource | None" = None


class PtxPlace(NamedTuple):
    function: str
    line: int
    instruction: str
    source: PtxSource | None = None

    def __str__(self) -> str:
        return f"{self.function} at line {self.line}, `{self.instruction}`"


class Touch(NamedTuple):
    """One thread's access, of those that a fault is about."""

    place: PtxPlace
    verb: str
    block: int
    """The block's number, with the grid's first axis counting fastest."""
    thread: int
    region: str
    byte: int
    """The offset from the start of the region."""


class PtxError(Exception):
    """The PTX is malformed, or uses something that the simulator does not implement."""


class SanitizerError(Exception):
    """A kernel did something that is undefined on a GPU.

    `check` is `bounds`, `alignment`, `uninitialised`, `race`, `barrier`, `trap`, `hang`,
    `discarded-read` or `launch`. `touches` has the faulty access, then any that it races with.
    """

    def __init__(
        self,
        check: str,
        message: str,
        place: PtxPlace | None = None,
        touches: tuple[Touch, ...] = (),
    ) -> None:
        super().__init__(check, message, place, touches)
        self.check, self.message, self.place, self.touches = check, message, place, touches

    def __str__(self) -> str:
        return f"{self.check}: {self.message}" + (f", in {self.place}" if self.place else "")


class BudgetError(Exception):
    """A launch would take more work than its budget has left."""

    def __init__(self, needed: int) -> None:
        super().__init__(f"the simulation needs {needed:,} units of work or more")
        self.needed = needed
