"""What a simulation has seen: its launches, and the faults among them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...ir import ExecutionError


@dataclass(frozen=True)
class SimulatedLaunch:
    kernel: str
    grid: tuple[int, int, int]
    settings: Mapping[str, Any]
    """The arguments that are numbers or strings, with `num_warps` and `num_stages`."""
    caller: str
    """The file and line that launched it."""
    uses_tf32: bool = False

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.kernel}, with grid {self.grid} and {settings}, from {self.caller}"


@dataclass(frozen=True)
class FaultyAccess:
    verb: str
    source: str | None
    """The file and line in Python."""
    block: tuple[int, ...]
    """The block's `tl.program_id` on each axis."""
    thread: int
    tensor: str
    element: int | None
    """The offset from the tensor's pointer, in elements. It is None in shared memory."""


@dataclass(frozen=True)
class Fault:
    check: str
    """One of the simulator's checks, such as `bounds`, `race` or `uninitialised`."""
    kernel: str
    source: str | None
    message: str
    accesses: tuple[FaultyAccess, ...] = ()
    """The faulty access, and for a race the other one."""


class KernelError(ExecutionError):
    """A simulated kernel did something that is undefined on a GPU."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault, self.failure, self.args = fault, fault.check, (fault,)


@dataclass
class Simulation:
    """What `simulate` yields."""

    target: str
    launches: list[SimulatedLaunch] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why the simulator could not run some launches."""
    keeps_going: bool = False
    """Whether a fault is only recorded, and is not raised."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def report(self, fault: Fault) -> None:
        __tracebackhide__ = True
        places = {(x.check, x.kernel, x.source) for x in self.faults}
        if not self.keeps_going or (fault.check, fault.kernel, fault.source) not in places:
            self.faults.append(fault)
        if not self.keeps_going:
            raise KernelError(fault) from None

    @property
    def totals(self) -> str:
        if not self.launches:
            return "no Triton kernel ran on the simulator, so nothing was checked"
        kernels = len({x.kernel for x in self.launches})
        return (
            f"simulated for {self.target}: kernels {kernels:,}, launches {len(self.launches):,}, "
            f"faults {len(self.faults):,}"
        )
