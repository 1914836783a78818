"""Any compiler that ships a PJRT plugin, loaded in a worker process."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ...ir import ExecutionError, InputError, Module, UnsupportedError
from ...ir.readers.portable import nested_result
from ..bounds.profile import XLA_GPU
from .base import DeviceArgs, Script, Traits
from .foreign import DEFAULT_TIMEOUT, runner_source, shared_process
from .xla import CRASH_PATTERNS, XlaBackend


def pjrt_source() -> str:
    runner = re.sub(r"from pjrt_api import .*\n", "", runner_source("pjrt_runner", "describe"))
    return f"{runner_source('pjrt_api')}\n\n{runner}"


class PjrtBackend:
    """An option `client_NAME` goes to the plugin's client. Any other is a compile option."""

    name = "pjrt"
    profile = XLA_GPU
    """Nothing says what a plugin runs on, so it has all the liberties of XLA on a GPU."""
    traits = Traits(
        refusals_are_findings=False,
        uses_gpus=True,
        has_own_process=True,
        is_cheap_to_repeat=True,
        crash_patterns=CRASH_PATTERNS,
    )

    def __init__(
        self,
        plugin: str | None = None,
        format: str = "mlir",
        python: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        if not plugin or not Path(str(plugin)).expanduser().is_file():
            found = f"; there is no file {plugin}" if plugin else ""
            raise InputError(f"the pjrt backend needs -O plugin=PATH, to a shared library{found}")
        if format not in ("mlir", "hlo"):
            raise InputError(f"format is mlir or hlo, not {format!r}")
        self._xla, self._form = XlaBackend(python, timeout=timeout), format
        own = {k.removeprefix("client_"): v for k, v in options.items() if k.startswith("client_")}
        path = str(Path(str(plugin)).expanduser().absolute())
        self._client = {"plugin": path, "client_options": own}
        self._options = {k: v for k, v in options.items() if not k.startswith("client_")}

    def _call(self, function: str, **arguments: Any) -> Any:
        process = shared_process("pjrt_runner", self._xla.python, {})
        return process.call(function, self._xla.timeout, **arguments)

    @property
    def device(self) -> str:
        return self._description

    @cached_property
    def _description(self) -> str:
        try:
            return self._call("describe", **self._client)
        except ExecutionError as error:
            raise InputError(
                f"the plugin {self._client['plugin']} does not start: {error}"
            ) from None

    def require_available(self) -> None:
        _ = self.device

    def _request(self, module: Module, device_args: DeviceArgs) -> dict[str, Any]:
        request = self._xla.request(module, device_args)
        if request.pop("global_shapes") is not None:
            raise UnsupportedError("the pjrt backend runs per-device programs; partition it first")
        del request["platform"]
        request["options"] |= self._options
        return {**self._client, "form": self._form, **request}

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        request = self._request(module, device_args)
        try:
            results = self._call("run", **request)
        except ExecutionError as error:
            raise self._xla.explained(error, request["hlo"]) from None
        return [nested_result(module.entry.root.shape, arrays) for arrays in results]

    def with_compile_options(self, options: Mapping[str, Any]) -> "PjrtBackend":
        changed = copy.copy(self)
        flags = {name: value for name, value in options.items() if name.startswith("xla_")}
        changed._options = flags | self._options
        return changed

    def script(self, module: Module, device_args: DeviceArgs) -> Script:
        return Script(pjrt_source(), self._request(module, device_args), {})
