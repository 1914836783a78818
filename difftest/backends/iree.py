"""IREE's CPU backend, in a worker process. jaxlib turns the module into StableHLO for it."""

import re
import shlex
from functools import cache
from typing import Any

from ...ir import ExecutionError, HloError, InputError, Module, UnsupportedError, parse
from ...ir.readers.portable import flat_arguments, nested_result, portable
from ...ir.values import array_leaves, checked_arguments
from ...ref.running import check_runnable
from ..bounds.profile import IREE
from ..process.supervisor import WorkerLostError, death
from .base import DeviceArgs, Script, Traits
from .foreign import (
    DEFAULT_TIMEOUT,
    MLIR_PATTERNS,
    RunnerProcess,
    checked_timeout,
    interpreter,
    runner_source,
    shared_process,
)
from .xla import XlaBackend

_PASSABLE = frozenset("pred s8 s16 s32 s64 u8 u16 u32 u64 f16 bf16 f32 f64 c64 c128".split())


@cache
def _describe(worker: RunnerProcess) -> str:
    return worker.call("describe", DEFAULT_TIMEOUT)


class IreeBackend:
    """`flags` go to iree-compile."""

    name = "iree"
    runner = "iree_runner"
    profile = IREE
    traits = Traits(refusals_are_findings=False, has_own_process=True, crash_patterns=MLIR_PATTERNS)

    def __init__(
        self,
        python: str | None = None,
        flags: str = "",
        timeout: float = DEFAULT_TIMEOUT,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise InputError(
                f"the iree backend has no option {name!r}; there are python, flags and timeout"
            )
        try:
            self.flags = shlex.split(str(flags))
        except ValueError as error:
            raise InputError(f"cannot read flags={flags}: {error}") from None
        self.timeout = checked_timeout(timeout)
        self._worker = shared_process(self.runner, interpreter(python), {})
        self._converter = XlaBackend(timeout=timeout)

    @property
    def device(self) -> str:
        return _describe(self._worker)

    def require_available(self) -> None:
        self.run(parse("x = f32[] constant(0)"), [[]])

    def request(self, module: Module, device_args: DeviceArgs) -> dict[str, Any]:
        """The arguments of the runner's `run`."""
        check_runnable(module)
        if len(device_args) > 1:
            raise UnsupportedError("the iree backend runs on one device")
        for op in (*module.entry.parameters, module.entry.root):
            for leaf in array_leaves(op.shape):
                if leaf.type.name not in _PASSABLE:
                    message = f"%{op.name}: IREE's runtime cannot pass {leaf.type} in or out"
                    raise UnsupportedError(message, op.location)
        return {
            "stablehlo": self._converter.to_stablehlo(str(portable(module))),
            "device_args": [flat_arguments(checked_arguments(module, device_args[0]))],
            "flags": self.flags,
        }

    def script(self, module: Module, device_args: DeviceArgs) -> Script:
        return Script(runner_source(self.runner, "describe"), self.request(module, device_args), {})

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        request, shape = self.request(module, device_args), module.entry.root.shape
        try:
            (arrays,) = self._worker.call("run", self.timeout, **request)
        except WorkerLostError:
            raise
        except ExecutionError as error:
            raise _explained(error.message) from None
        return [nested_result(shape, arrays)]


def _explained(message: str) -> HloError:
    """A diagnostic of iree-compile is a refusal; its death by a signal is a crash."""
    if "Unknown command line argument" in message:
        return InputError(re.findall(r"Unknown command line argument '.*?'", message)[0])
    if signalled := re.search(r"Error code: (-\d+)", message):
        frames = re.findall(r"LLVM ERROR.*|Assertion.*|UNREACHABLE.*", message)
        return death(int(signalled[1]), "".join(frames[:1]), "iree-compile")
    if diagnostic := re.search(r"CompilerToolError.*?error: ([^\n]*)", message, re.S):
        return UnsupportedError(diagnostic[1][:500])
    return ExecutionError(message[:2000])
