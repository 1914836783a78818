"""The `xla-gpu` backend."""

import os
import random
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ....ir import ExecutionError, InputError, Instruction, Module, UnsupportedError, parse
from ....ir.devices import device_grid
from ....ir.readers.jax_bridge import callbacks_of
from ....ir.readers.portable import flat_arguments, nested_result
from ....ir.scanner import suggestion
from ....ir.values import checked_arguments
from ...bounds.profile import XLA_GPU, Profile
from ..base import DeviceArgs, Origin, Script, Traits, split_names
from ..foreign import DEFAULT_TIMEOUT, shared_process
from ..partitioning import own_invalid_ops_as_crashes, require_partitioned
from ..pjrt import pjrt_source
from ..xla import CRASH_PATTERNS, EVERY_PASS, XlaBackend, is_compile_option, sorted_out
from .choices import draw_options
from .kernels import Observer
from .program import XlaProgram
from .targets import target_spec

_DEFAULT_FLAGS = {
    # Both need a GPU.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_cub_radix_sort": False,
}
_TILE_FLAGS = ("xla_gpu_override_triton_config", "xla_gpu_override_gemm_autotuner")
_SWITCHES = {"triton-gemm": {"xla_gpu_enable_triton_gemm": False}}
"""What is not a pass of XLA's, but can be left out like one."""
_BAD_INPUT = re.compile(r"Failed after pipeline-start|Could not convert JSON string to proto")
"""XLA's verifier refuses the module as it came, or it was compiled for another kind of device."""
_OWN_OPTIONS = """python target as_is flags disable timeout dump discarded_reads triton_tile
triton_warps triton_stages triton_tma""".split()

_descriptions: dict[Any, dict[str, Any]] = {}


def _triton_config(options: dict[str, Any]) -> str:
    if not any(name.startswith("triton_") for name in options):
        return ""
    tile = re.fullmatch(r"(\d+)x(\d+)x(\d+)", str(options.get("triton_tile", "64x64x32")))
    warps, stages = options.get("triton_warps", 4), options.get("triton_stages", 1)
    sizes = [*map(int, tile.groups()), warps] if tile else [0]
    if not all(type(n) is int and n > 0 and n.bit_count() == 1 for n in sizes):
        raise InputError("triton_tile must be MxNxK, and those and triton_warps powers of two")
    if type(stages) is not int or stages < 1:
        raise InputError(f"triton_stages must be a positive number, not {stages!r}")
    return (
        "block_m: {} block_n: {} block_k: {} num_warps: {} ".format(*sizes)
        + f"num_stages: {stages} num_ctas: 1 is_tma_allowed: {_truth(options, 'triton_tma')}"
    )


def _truth(options: dict[str, Any], name: str) -> bool:
    if options.get(name, False) not in (False, True):
        raise InputError(f"{name} must be true or false, not {options[name]!r}")
    return bool(options.get(name))


class XlaGpuBackend:
    """docs/xla-gpu.md lists the options. Any that starts with `xla_` is XLA's own."""

    name = "xla-gpu"
    traits = Traits(
        refusals_are_findings=False,
        is_native=False,
        has_own_process=True,
        crash_patterns=CRASH_PATTERNS,
        jax_platform="cuda",
    )

    def __init__(self, **options: Any) -> None:
        for name in (x for x in options if x not in _OWN_OPTIONS and not is_compile_option(x)):
            raise InputError(
                f"the xla-gpu backend has no option {name!r}{suggestion(name, _OWN_OPTIONS)}; "
                f"there are {', '.join(_OWN_OPTIONS)}, and XLA's own, which start with xla_"
            )
        if options.get("discarded_reads", "note") not in ("note", "fail"):
            raise InputError(f"discarded_reads is note or fail, not {options['discarded_reads']!r}")
        self.options, self.as_is = options, _truth(options, "as_is")
        self.target, self._spec = target_spec(str(options.get("target", "H100")))
        self._triton = _triton_config(options)
        self._xla = XlaBackend(**{k: options[k] for k in ("python", "timeout") if k in options})
        self._programs: WeakKeyDictionary[Module, XlaProgram] = WeakKeyDictionary()
        """Repeats and other inputs run one module many times."""
        self._last_run: XlaProgram | None = None

    @property
    def profile(self) -> Profile:
        keeps_excess = self.options.get("xla_allow_excess_precision", True)
        return replace(XLA_GPU, skips_conversions=bool(keeps_excess))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.options,)

    def _environment(self) -> dict[str, str]:
        flags = [os.environ.get("XLA_FLAGS", ""), str(self.options.get("flags", ""))]
        # A dead process is judged by its last words, which must not be chatter.
        return {"XLA_FLAGS": " ".join(filter(None, flags)), "TF_CPP_MIN_LOG_LEVEL": "2"}

    def _call(self, function: str, timeout: float, **arguments: Any) -> Any:
        process = shared_process("xla_gpu_runner", self._xla.python, self._environment())
        return process.call(function, timeout, **arguments)

    @property
    def _plugin(self) -> dict[str, Any]:
        key = self._xla.python, self._spec
        if key not in _descriptions:
            try:
                _descriptions[key] = self._call("describe", DEFAULT_TIMEOUT, spec=self._spec)
            except ExecutionError as error:
                raise InputError(f"XLA cannot use the target {self.target}: {error}") from None
        return _descriptions[key]

    @property
    def device(self) -> str:
        return f"CUDA plugin {self._plugin['version']} for {self.target}, on the simulator"

    def require_available(self) -> None:
        try:
            self.run(
                parse("HloModule m, is_scheduled=true\nENTRY e {\nx = f32[] constant(0)\n}"), [[]]
            )
        except ExecutionError as error:
            raise InputError(f"XLA:GPU does not start: {error}") from None

    @cached_property
    def _on_a_gpu(self) -> XlaBackend:
        """The same compile, on a real card."""
        known, disabled = self._plugin["flags"], split_names(self.options.get("disable", ()))
        flags: dict[str, Any] = dict(_DEFAULT_FLAGS)
        if self._triton:
            flags[next(name for name in _TILE_FLAGS if name in known)] = self._triton
        for name in disabled:
            flags |= _SWITCHES.get(name, {})
        flags |= {name: value for name, value in self.options.items() if name.startswith("xla_")}
        for name in flags.keys() - known:
            raise InputError(f"{self.device} has no flag {name}{suggestion(name, known)}")
        passes = [name for name in disabled if name not in _SWITCHES]
        flags |= {name: value for name, value in self.options.items() if is_compile_option(name)}
        return XlaBackend(None, "cuda", self.options.get("flags", ""), passes, **flags)

    def _keeps(self, module: Module) -> bool:
        """XLA skips its passes for any module that has a schedule, and for no other."""
        return self.as_is and bool(module.attributes.get("is_scheduled"))

    def _request(self, module: Module, device_args: DeviceArgs) -> dict[str, Any]:
        if not self._keeps(module):
            return self._on_a_gpu.request(module, device_args)
        count = len(device_args)
        return {
            "hlo": str(module),
            "device_args": [flat_arguments(checked_arguments(module, x)) for x in device_args],
            "grid": list(device_grid(module, count) if count > 1 else (1, 1)),
            "options": self._on_a_gpu.compile_options(),
            "global_shapes": None,
        }

    def _compile(self, function: str, request: dict[str, Any], dump: str | None = None) -> Any:
        settings = {name: request[name] for name in ("hlo", "grid", "options")}
        try:
            return self._call(
                function,
                self._xla.timeout,
                **settings,
                spec=self._spec,
                dump=dump,
            )
        except ExecutionError as error:
            # XLA's verifier speaks alike of what it was given and of what a pass has broken.
            if _BAD_INPUT.search(error.message) and not error.signal:
                raise UnsupportedError(error.message[:2000]) from None
            raise (error if "\nFailed after " in error.message else sorted_out(error)) from None

    def program(self, module: Module, device_args: DeviceArgs) -> XlaProgram:
        known = self._programs.get(module)
        if not known or known.argument_lists != len(device_args):
            request, dump = self._request(module, device_args), self._dump_folder()
            compiled = self._compile("compile_module", request, dump) | {"is_kept": bool(dump)}
            self._programs[module] = XlaProgram(
                compiled, tuple(request["grid"]), len(device_args), callbacks_of(module)
            )
        return self._programs[module]

    def _dump_folder(self) -> str | None:
        if not (given := self.options.get("dump") or self.options.get("xla_dump_to")):
            return None
        try:
            (folder := Path(str(given)).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot dump to {given}: {error.strerror}") from None
        return str(folder)

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        return self.run_observed(module, device_args, None)

    def run_observed(
        self, module: Module, device_args: DeviceArgs, observe: Observer | None
    ) -> list[Any]:
        return self._results(module, device_args, observe)[: len(device_args)]

    def run_copies(self, module: Module, args: Sequence[Any]) -> list[Any]:
        return self._results(module, [args], None)

    def _results(
        self, module: Module, device_args: DeviceArgs, observe: Observer | None
    ) -> list[Any]:
        with own_invalid_ops_as_crashes(module, lambda plain: self.program(plain, device_args)):
            program, request = self.program(module, device_args), self._request(module, device_args)
        self._last_run = program
        if (dims := request["global_shapes"]) is None:
            results = program.run(request["device_args"], observe)
        else:
            require_partitioned(module, program.parameter_tiles)
            results = program.run_global(request["device_args"][0], dims, observe)
        if program.discarded_reads and self.options.get("discarded_reads") == "fail":
            raise program.explained(program.discarded_reads[0])
        return [nested_result(module.entry.root.shape, arrays) for arrays in results]

    def describe_kernel(self, op: Instruction) -> str:
        return self._last_run.describe(op.name) if self._last_run else ""

    def notes(self, module: Module) -> list[str]:
        if module not in self._programs:
            return []
        program, notes = self._programs[module], []
        if not self.as_is and module.attributes.get("is_scheduled"):
            notes.append("compiled afresh: -O as_is=true keeps this module's fusions and layouts")
        elif self.as_is and not self._keeps(module):
            notes.append("compiled afresh: as_is needs an optimised module, with is_scheduled=true")
        if libraries := program.translation.libraries:
            notes.append(f"evaluated by their meaning, not run: {', '.join(libraries)}")
        return notes + [str(read) for read in program.discarded_reads[:1]]

    def passes(self, module: Module, device_args: DeviceArgs) -> list[str]:
        changing = self._compile("changing_passes", self._request(module, device_args))
        return [*changing, *_SWITCHES, "llvm-optimization"]

    def dump(self, module: Module, device_args: DeviceArgs, folder: Path) -> None:
        request = self._request(module, device_args)
        request["options"] |= EVERY_PASS
        self._compile("compile_module", request, str(folder))

    def origin(self, module: Module) -> Origin | None:
        kept = Origin("as is", "the module with its own fusions, layouts and schedule")
        return kept if self._keeps(module) else None

    def with_compile_options(self, options: Mapping[str, Any]) -> "XlaGpuBackend":
        carried = {name: value for name, value in options.items() if is_compile_option(name)}
        return XlaGpuBackend(**carried | self.options)

    def without(self, passes: Sequence[str]) -> "XlaGpuBackend":
        disabled = ",".join([*split_names(self.options.get("disable", ())), *passes])
        return XlaGpuBackend(**self.options | {"disable": disabled, "dump": None})

    def draw_options(
        self, source: random.Random, devices: int, wanted: Collection[str]
    ) -> tuple[dict[str, Any], Collection[str]]:
        options = draw_options(source, devices, wanted, self._plugin["flags"])
        return options, options.keys() - {"triton_tile", "discarded_reads"}

    def script(self, module: Module, device_args: DeviceArgs) -> Script:
        if not self._keeps(module):
            return self._on_a_gpu.script(module, device_args)
        # jax's own way in goes through StableHLO, which has no fusions.
        request = self._request(module, device_args)
        del request["global_shapes"]
        request |= {"plugin": "", "form": "hlo", "client_options": {"preallocate": False}}
        return Script(pjrt_source(), request | {"as_is": True}, self._environment())


def _rebuilt(options: dict[str, Any]) -> XlaGpuBackend:
    return XlaGpuBackend(**options)
