"""How hard, and against what, a result is judged."""

import math
from dataclasses import dataclass

from ...ir import InputError


@dataclass(frozen=True)
class Policy:
    strict: bool = False
    """Demand rounding after every op, whatever the backend's profile allows."""
    rtol: float | None = None
    atol: float | None = None
    """With either, floats are held to atol + rtol × |reference| in place of the tiers."""
    repeat: int | None = None
    """Runs of the backend. By default one, or many if it says that they are cheap."""
    thorough: bool = True
    """Otherwise only sound bounds fail it, and any evidence ends the work, as in a campaign."""

    def __post_init__(self) -> None:
        for name in ("rtol", "atol"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}")
        if self.repeat is not None and not (isinstance(self.repeat, int) and self.repeat > 0):
            raise InputError(f"repeat must be a positive integer, not {self.repeat!r}")

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def flags(self) -> list[str]:
        """As the command line spells it."""
        given = {name: getattr(self, name) for name in ("rtol", "atol", "repeat")}
        valued = [f"--{name}={value}" for name, value in given.items() if value is not None]
        return ["--strict"] * self.strict + valued


THOROUGH = Policy()
QUICK = Policy(thorough=False)
