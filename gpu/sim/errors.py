"""What the simulator reports."""


class PtxError(Exception):
    """The PTX is malformed, or uses something that the simulator does not implement."""


class SanitizerError(Exception):
    """A kernel did something that is undefined on a GPU.

    `check` is `bounds`, `alignment`, `uninitialised`, `race`, `barrier`, `trap` or `hang`.
    """

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check
        self.message = message

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


class BudgetError(Exception):
    """A launch would take more work than its budget has left."""

    def __init__(self, needed: int) -> None:
        super().__init__(f"the simulation needs {needed:,} units of work or more")
        self.needed = needed
