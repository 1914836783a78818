"""Any program that takes a module and its arguments in files, and writes the results to one."""

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ...corpus.case import Case, load_results, save_arrays
from ...ir import ExecutionError, InputError, Module, UnsupportedError
from ...ir.devices import require_few_devices
from ...ir.readers.jax_bridge import with_device_counts
from ...ir.readers.portable import flat_arguments, nested_result, portable
from ...ir.values import checked_arguments
from ..bounds.profile import profile_named
from ..process.programs import run_program
from ..process.supervisor import death
from .base import DeviceArgs, Traits
from .foreign import DEFAULT_TIMEOUT, MLIR_PATTERNS, checked_timeout
from .xla import XlaBackend

_SUFFIXES = {"hlo": ".hlo", "stablehlo": ".mlir"}
_PLACES = re.compile(r"\{(module|inputs|outputs)\}")
_REFUSED = 3
"""The exit status that means `unsupported`, as it does for hlocheck itself."""


def _one_of(option: str, value: str, choices: dict[str, Any]) -> Any:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


class CommandBackend:
    """Runs a program, with no shell.

    In `run`, `{module}`, `{inputs}` and `{outputs}` stand for paths.
    """

    name = "command"
    traits = Traits(refusals_are_findings=False, has_own_process=True, crash_patterns=MLIR_PATTERNS)

    def __init__(
        self,
        run: str = "",
        format: str = "hlo",
        profile: str = "xla",
        timeout: float = DEFAULT_TIMEOUT,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise InputError(
                f"the command backend has no option {name!r}; there are run, format, profile and "
                "timeout"
            )
        try:
            self.words = shlex.split(str(run))
        except ValueError as error:
            raise InputError(f"cannot read run={run}: {error}") from None
        if self.words and not _PLACES.search(str(run)):
            self.words += ["{module}", "{inputs}", "{outputs}"]
        self.suffix, self.timeout = _one_of("format", format, _SUFFIXES), checked_timeout(timeout)
        self.profile, self.device = profile_named(profile), " ".join(self.words[:1])

    def require_available(self) -> None:
        if not self.words:
            raise InputError("give the command, as -O run='PROGRAM {module} {inputs} {outputs}'")
        if not shutil.which(self.words[0]):
            raise InputError(f"there is no program {self.words[0]} to run")

    def _text(self, module: Module) -> str:
        if self.suffix == ".hlo":
            return str(module)
        # The conversion runs in a process of its own, since the converter aborts on some modules.
        return with_device_counts(XlaBackend().to_stablehlo(str(portable(module))), module)

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        self.require_available()
        require_few_devices(module, max(len(device_args), module.num_partitions))
        arrays = [flat_arguments(checked_arguments(module, args)) for args in device_args]
        with tempfile.TemporaryDirectory() as folder:
            names = {"module": f"module{self.suffix}", "inputs": "in.npz", "outputs": "out.npz"}
            paths = {key: Path(folder, name) for key, name in names.items()}
            paths["module"].write_text(self._text(module), encoding="utf-8")
            save_arrays(paths["inputs"], Case(module, arrays))
            words = [_PLACES.sub(lambda found: str(paths[found[1]]), word) for word in self.words]
            status, said = run_program(words, self.timeout)
            if status == _REFUSED:
                raise UnsupportedError(said.strip()[-2000:] or f"{self.device} refuses it")
            if status:
                raise death(status, said)
            try:
                results = load_results(paths["outputs"], module, len(device_args))
            except InputError as error:
                said = error.message.replace(f"{folder}{os.sep}", "")
                raise ExecutionError(f"{self.device} gave no results that fit: {said}") from None
        return [nested_result(module.entry.root.shape, own) for own in results]
