"""The entry points of the reference."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import InputError, Instruction, Module
from ..ir.demands import require_small_arrays
from ..ir.devices import device_grid, is_global
from ..ir.limiting import Limits, current_limits, limits, trips_limited_to
from ..ir.manual import has_manual_region
from ..ir.scanner import suggestion
from ..ir.values import (
    checked_arguments,
    elided_constant_error,
    flatten,
    require_executable,
)
from ..ir.verifier import require_module
from .interpreter import Interpreter
from .precision import in_f64, wide_value
from .rendezvous import Rendezvous

_runnable: WeakKeyDictionary[Module, tuple[int, Limits]] = WeakKeyDictionary()
"""The number of devices and the limits with which each module last passed `check_runnable`."""


def run(
    module: Module,
    *args: Any,
    f64: bool = False,
    infeed: Iterable[Any] = (),
    outfeed: list[Any] | None = None,
    seed: int = 0,
    max_loop_trips: int | None = None,
) -> Any:
    """Run a module on one device. A sharded module takes and gives its global arrays.

    With `f64`, floats are computed and returned in f64. `infeed` holds the values that the module
    reads from the host, and those that it writes are appended to `outfeed`. `seed` drives `rng`.
    """
    sent: list[Any] = []
    with limits(**trips_limited_to(max_loop_trips)):
        result = execute(module, [args], f64=f64, infeed=deque(infeed), outfeed=sent, seed=seed)[0]
    if outfeed is not None:
        outfeed.extend(_owned(value, set()) for value in sent)
    return result


def run_replicated(
    module: Module,
    device_args: Sequence[Sequence[Any]],
    *,
    f64: bool = False,
    seed: int = 0,
    max_loop_trips: int | None = None,
) -> list[Any]:
    """Run a per-device program on as many devices as there are argument lists.

    With one list, a module of global arrays runs whole.
    """
    require_module(module)
    if len(device_args) != 1 or not is_global(module):
        device_grid(module, len(device_args))
    with limits(**trips_limited_to(max_loop_trips)):
        return execute(module, device_args, f64=f64, seed=seed)


def trace(
    module: Module, *args: Any, names: Iterable[str] | None = None, f64: bool = False
) -> dict[str, Any]:
    """Return the values of the named instructions, or of all those in the entry.

    A name may be qualified, as `computation/name`. Inside a loop, the value is that of the last
    trip.
    """
    require_executable(module)
    target = in_f64(module) if f64 else module
    known = {
        name: op
        for computation in target.entry.reachable
        for op in computation.instructions
        for name in (op.name, f"{computation.name}/{op.name}")
    }
    wanted: dict[Instruction, str] = {}
    for name in [op.name for op in target.entry.instructions] if names is None else names:
        if name.removeprefix("%") not in known:
            raise InputError(f"the module has no instruction named {name}{suggestion(name, known)}")
        wanted[known[name.removeprefix("%")]] = name
    values: dict[str, Any] = {}

    def observe(op: Instruction, value: Any) -> None:
        if op in wanted:
            values[wanted[op]] = value

    execute(target, [_widened(module, args) if f64 else args], observe=observe)
    return {name: _owned(value, set()) for name, value in values.items()}


def _widened(module: Module, args: Sequence[Any]) -> list[Any]:
    shapes = [parameter.shape for parameter in module.entry.parameters]
    return list(map(wide_value, checked_arguments(module, args), shapes))


def execute(
    module: Module, device_args: Sequence[Sequence[Any]], f64: bool = False, **options: Any
) -> list[Any]:
    check_runnable(module, len(device_args))
    if f64:
        module, device_args = in_f64(module), [_widened(module, args) for args in device_args]
    arguments = [checked_arguments(module, args) for args in device_args]
    results = on_devices(module, arguments, Interpreter, **options)
    taken = {id(_memory_of(leaf)) for args in arguments for leaf in flatten(tuple(args))}
    return [_owned(result, taken) for result in results]


def check_runnable(module: Module, devices: int = 1) -> None:
    require_module(module)
    if _runnable.get(module) == (devices, current_limits()):
        return
    require_executable(module)
    require_small_arrays(module, devices)
    if error := elided_constant_error(module):
        raise error
    _runnable[module] = devices, current_limits()


def on_devices(
    module: Module,
    arguments: Sequence[Sequence[Any]],
    interpreter: Callable[..., Interpreter],
    **options: Any,
) -> list[Any]:
    """Evaluate the entry once for each list of arguments."""
    count = len(arguments)
    if count == 1 and has_manual_region(module):
        device_grid(module, module.num_partitions)
        arguments = list(arguments) * module.num_partitions
    rendezvous = Rendezvous(
        *(device_grid(module, len(arguments)) if len(arguments) > 1 else (1, 1))
    )

    def program(device: int) -> Any:
        return interpreter(module, device, rendezvous, **options).call(
            module.entry, arguments[device]
        )

    return rendezvous.run(program)[:count]


def _owned(value: Any, taken: set[int]) -> Any:
    """Return a result that shares no memory with an input, a constant or another result."""
    if isinstance(value, tuple):
        return tuple(_owned(element, taken) for element in value)
    if value is None:
        return None
    memory = _memory_of(value)
    is_whole = isinstance(memory, np.ndarray) and memory.flags.owndata and memory.size == value.size
    if id(memory) in taken or not (is_whole and value.flags.writeable and value.flags.c_contiguous):
        return np.array(value, order="C")
    taken.add(id(memory))
    return value


def _memory_of(x: Any) -> Any:
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    return x
