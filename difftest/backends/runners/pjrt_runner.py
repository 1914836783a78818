"""Compiles and runs HLO text through the client of any PJRT plugin."""

import ctypes
import functools
import json
from contextlib import ExitStack
from importlib.metadata import distributions
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib import _hlo, _jax  # pyright: ignore[reportAttributeAccessIssue]
from jaxlib.mlir.dialects import stablehlo
from pjrt_api import Plugin, named_values, program, record, text, words  # pyright: ignore

_TYPES = """- bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
bfloat16 complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz
float8_e4m3fnuz int4 uint4 - int2 uint2 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn int1
uint1 float6_e2m3fn float6_e3m2fn""".split()
_EXECUTE_OPTIONS = (
    # All are left zero, but XLA's plugins refuse a structure that ends before `incarnations`.
    "sends receives send_count receive_count launch:int undonated undonated_size context "
    "call_location task_count tasks incarnations multi_slice is_major_to_minor output_callbacks "
    "output_callback_count"
)
_LAYOUT = "tiled_size tiled_extensions order order_size tiles tile_sizes tile_count type:int"
_RUN_BACKEND_ONLY = b"\x1a\x02\x58\x01"
"""These bytes are appended to a CompileOptionsProto, since jaxlib cannot set this option."""


@functools.cache
def _plugin(path: str) -> Any:
    """Load the plugin at this path, or jax's CUDA plugin if there is no path."""
    installed = (
        f for d in distributions() for f in d.files or () if f.name == "xla_cuda_plugin.so"
    )
    return Plugin(path or str(next(installed).locate()))


@functools.cache
def _client(path: str, options: str) -> int:
    return _plugin(path).call("Client_Create", options=named_values(json.loads(options))).client


def describe(plugin: str, client_options: dict[str, Any]) -> str:
    api, client = _plugin(plugin), _client(plugin, json.dumps(client_options))
    name = text(api.call("Client_PlatformName", client=client), "name")
    version = text(api.call("Client_PlatformVersion", client=client), "version")
    return " ".join(
        f"{(name + b' ' + version).decode(errors='replace')}, PJRT {api.version}".split()
    )


def code_for(api: Any, hlo: str, form: str) -> Any:
    """Encode the module.

    For `mlir`, that is StableHLO bytecode of a version that the plugin reads.
    """
    try:
        proto = _hlo.hlo_module_from_text(hlo).as_serialized_hlo_module_proto()
        if form == "hlo":
            return program(proto, form)
        module = _jax.mlir.xla_computation_to_mlir_module(_hlo.XlaComputation(proto))
        weeks = stablehlo.StablehloCompatibilityRequirement.WEEK_12
        version = ".".join(map(str, api.numbers("stablehlo_current_version")))
        version = version or stablehlo.get_version_from_compatibility_requirement(weeks)
        version = stablehlo.get_smaller_version(version, stablehlo.get_current_version())
        return program(_jax.mlir.serialize_portable_artifact(module, version, False), form)
    except _jax.JaxRuntimeError as error:
        raise NotImplementedError(f"jaxlib cannot convert it: {error}".splitlines()[0]) from None


def compile_options(grid: list[int], options: dict[str, Any], as_is: bool = False) -> bytes:
    made = _jax.CompileOptions()
    made.num_replicas, made.num_partitions = grid
    made.device_assignment = _jax.DeviceAssignment.create(
        np.arange(grid[0] * grid[1]).reshape(grid)
    )
    made.executable_build_options.use_spmd_partitioning = grid[1] > 1
    made.env_option_overrides = list(options.items())
    return made.SerializeAsString() + _RUN_BACKEND_ONLY * as_is


def _list(values: Any) -> Any:
    return (ctypes.c_size_t * len(values))(*values)


def _upload(api: Any, client: int, device: int, array: Any) -> int:
    made = api.call(
        "Client_BufferFromHostBuffer",
        client=client,
        data=array.tobytes(),
        type=_TYPES.index(array.dtype.name),
        dims=_list(array.shape),
        device=device,
    )
    api.wait(made.event)
    return made.buffer


def _download(api: Any, buffer: int) -> Any:
    name = _TYPES[api.call("Buffer_ElementType", buffer=buffer).type]
    dims = words(api.call("Buffer_Dimensions", buffer=buffer), "dims")
    array = np.zeros(dims, getattr(ml_dtypes, name, name))
    layout = record(_LAYOUT, tiled_size=56, order=_list(range(array.ndim)[::-1]))
    made = api.call(
        "Buffer_ToHostBuffer",
        buffer=buffer,
        layout=layout,
        data=array.ctypes.data,
        data_size=array.nbytes,
    )
    api.wait(made.event)
    return array


def run(
    plugin: str,
    client_options: dict[str, Any],
    form: str,
    hlo: str,
    device_args: list[list[Any]],
    grid: list[int],
    options: dict[str, Any],
    as_is: bool = False,
) -> list[list[Any]]:
    """Return each device's results."""
    api, client = _plugin(plugin), _client(plugin, json.dumps(client_options))
    count = len(words(api.call("Client_AddressableDevices", client=client), "devices"))
    if count < len(device_args):
        raise NotImplementedError(
            f"it needs {len(device_args)} devices, and the plugin has {count}"
        )
    with ExitStack() as stack:

        def owned(buffer: int) -> int:
            stack.callback(api.call, "Buffer_Destroy", buffer=buffer)
            return buffer

        code, settings = code_for(api, hlo, form), compile_options(grid, options, as_is)
        loaded = api.call(
            "Client_Compile", client=client, program=code, options=settings
        ).executable
        stack.callback(api.call, "LoadedExecutable_Destroy", loaded=loaded)
        executable = api.call("LoadedExecutable_GetExecutable", loaded=loaded).executable
        stack.callback(api.call, "Executable_Destroy", executable=executable)
        outputs = api.call("Executable_NumOutputs", executable=executable).count
        devices = words(api.call("LoadedExecutable_AddressableDevices", loaded=loaded), "devices")
        arguments = [
            _list([owned(_upload(api, client, device, x)) for x in arrays])
            for device, arrays in zip(devices, device_args, strict=True)
        ]
        results, events = [_list([0] * outputs) for _ in devices], _list([0] * len(devices))
        api.call(
            "LoadedExecutable_Execute",
            loaded=loaded,
            options=record(_EXECUTE_OPTIONS),
            arguments=_list([*map(ctypes.addressof, arguments)]),
            device_count=len(devices),
            argument_count=len(device_args[0]),
            results=_list([*map(ctypes.addressof, results)]),
            events=events,
        )
        buffers = [[*map(owned, own)] for own in results]
        for event in events:
            api.wait(event)
        return [[_download(api, buffer) for buffer in own] for own in buffers]
