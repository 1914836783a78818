"""A limit on how much the simulator does, which unlike a timeout is the same on every machine."""

import math
from dataclasses import dataclass

from .errors import BudgetError

STEP_OVERHEAD = 2000
"""An instruction costs the simulator about this many threads' worth, even for one thread."""
LAUNCH_OVERHEAD = 50 * STEP_OVERHEAD
_UNFORESEEN_SHARES = 10


@dataclass
class Budget:
    """Work is counted in instructions times threads. Several launches may share a budget."""

    limit: float = math.inf
    spent: int = 0

    def require(self, work: int) -> None:
        """Stop now, if this much more is on its way."""
        if self.spent + work > self.limit:
            raise BudgetError(self.spent + work)

    def require_open_ended(self, work: int) -> None:
        """Limit a loop inside a kernel, whose end cannot be predicted, to a share of the budget."""
        self.require(work)
        if work * _UNFORESEEN_SHARES > self.limit:
            raise BudgetError(work * _UNFORESEEN_SHARES)

    def spend(self, work: int) -> None:
        self.require(work + LAUNCH_OVERHEAD)
        self.spent += work + LAUNCH_OVERHEAD
