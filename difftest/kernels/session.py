"""Puts the simulator in the place of a GPU, for Triton and PyTorch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

from ...ir import InputError
from ..backends.xla_gpu.targets import CARDS
from .records import Simulation

if TYPE_CHECKING:
    from .cuda_stand_in import CudaOnCpu
    from .driver import SimulatorDriver
    from .tuning import EveryConfiguration

DEFAULT_TARGET = "H100"


class SimulatedCard(NamedTuple):
    simulation: Simulation
    driver: "SimulatorDriver"
    mode: "CudaOnCpu"
    tuning: "EveryConfiguration"


current_card: ContextVar[SimulatedCard | None] = ContextVar("current_card", default=None)


@contextmanager
def simulated_card(target: str) -> Iterator[SimulatedCard]:
    name = str(target).upper().replace(" ", "")
    if name not in CARDS:
        raise InputError(f"the target {target} is not one of {', '.join(CARDS)}")
    if missing := [x for x in ("triton", "torch") if find_spec(x) is None]:
        advice = "pip install 'hlocheck[kernels]' torch"
        raise InputError(f"simulating kernels needs {' and '.join(missing)}: {advice}")
    # Triton's interpreter would run in the place of the compiled kernel.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        from .cuda_stand_in import CudaOnCpu, standing_in
        from .driver import SimulatorDriver
        from .tensors import TensorLedger
        from .tuning import EveryConfiguration

        simulation, ledger = Simulation(name), TensorLedger()
        driver = SimulatorDriver(simulation, CARDS[name], ledger)
        card = SimulatedCard(
            simulation, driver, CudaOnCpu(simulation, ledger), EveryConfiguration(driver)
        )
        outer = current_card.get()
        covering = mock.patch.object(outer.mode, "is_covered", True) if outer else nullcontext()
        token = current_card.set(card)
        try:
            with (
                covering,
                driver.active(),
                card.tuning.active(),
                standing_in(card.mode, name, CARDS[name]),
            ):
                yield card
        finally:
            current_card.reset(token)


@contextmanager
def simulate(target: str = DEFAULT_TARGET) -> Iterator[Simulation]:
    """Compile each Triton launch for a card, and run it on the simulator with all its checks.

    Tensors stay on the CPU, even where the code asks for `device="cuda"`. A launch that does
    something undefined raises `KernelError`. The `Simulation` lists the launches and the faults.
    """
    with simulated_card(target) as card:
        yield card.simulation
