"""A limit on how much the simulator does, which unlike a timeout is the same on every machine."""

import math
from dataclasses import dataclass

from .errors import BudgetError

STEP_OVERHEAD = 2000
"""An instruction costs the simulator about this many threads' worth, even for one thread."""


@dataclass
class Budget:
    """Work is counted in instructions times threads. Several launches may share a budget."""

    limit: float = math.inf
    spent: int = 0

    def require(self, work: int) -> None:
        if self.spent + work > self.limit:
            raise BudgetError(self.spent + work)

    def spend(self, work: int) -> None:
        self.require(work)
        self.spent += work
