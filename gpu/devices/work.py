"""Holds one run on the simulator, with all its launches and devices, to `max_simulated_work`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ...ir import Module
from ...ir.limiting import current_limits
from ..sim import Budget, BudgetError

_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def current_budget() -> Budget:
    """Nothing spends it on a real GPU."""
    return _budget.get() or Budget()


@contextmanager
def metered(module: Module) -> Iterator[None]:
    limits = current_limits()
    token = _budget.set(Budget(limits.max_simulated_work))
    try:
        yield
    except BudgetError as error:
        what = f"simulating {module.name} takes about {error.needed:,} units of work or more"
        raise limits.error("max_simulated_work", what, module.location) from None
    finally:
        _budget.reset(token)
