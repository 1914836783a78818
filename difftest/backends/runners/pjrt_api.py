"""The PJRT C API, through ctypes. Its structures only ever grow, so any plugin reads these."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_FUNCTIONS = {
    # The place in the table of functions, and the fields of the argument: pointers and sizes, or
    # ints where marked.
    "Error_Destroy": (0, "error"),
    "Error_Message": (1, "error message message_size"),
    "Error_GetCode": (2, "error code:int"),
    "Plugin_Initialize": (3, ""),
    "Plugin_Attributes": (4, "values values_size"),
    "Event_Destroy": (5, "event"),
    "Event_Await": (8, "event"),
    "Client_Create": (10, "options options_size get get_with put put_with client try try_with"),
    "Client_PlatformName": (12, "client name name_size"),
    "Client_PlatformVersion": (14, "client version version_size"),
    "Client_AddressableDevices": (16, "client devices devices_size"),
    "Client_Compile": (20, "client program options options_size executable"),
    "Client_BufferFromHostBuffer": (
        22,
        "client data type:int dims dims_size strides strides_size semantics:int device memory "
        "layout event buffer",
    ),
    "Executable_Destroy": (40, "executable"),
    "Executable_NumOutputs": (44, "executable count"),
    "Executable_Serialize": (49, "executable data data_size owner deleter"),
    "LoadedExecutable_Destroy": (50, "loaded"),
    "LoadedExecutable_GetExecutable": (51, "loaded executable"),
    "LoadedExecutable_AddressableDevices": (52, "loaded devices devices_size"),
    "LoadedExecutable_Execute": (
        55,
        "loaded options arguments device_count argument_count results events device",
    ),
    "Buffer_Destroy": (58, "buffer"),
    "Buffer_ElementType": (59, "buffer type:int"),
    "Buffer_Dimensions": (60, "buffer dims dims_size"),
    "Buffer_ToHostBuffer": (70, "buffer layout data data_size event"),
    "TopologyDescription_Create": (82, "name name_size options options_size topology"),
    "Compile": (89, "topology program options options_size client executable"),
}
_HEADER_WORDS = 5
"""The table's size, its extensions and its version come before the functions."""
_CODES = """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED""".split()


class PjrtError(Exception):
    """An error from the plugin. Its message starts with the name of the status."""


def record(fields: str, **values: Any) -> Any:
    """A structure of the API. Bytes or an array given for `x` also set `x_size`."""
    named = (field.partition(":") for field in f"struct_size extensions {fields}".split())
    members = [(name, c_int if kind else c_size_t) for name, _, kind in named]
    made = type("Record", (ctypes.Structure,), {"_fields_": members})()
    made.struct_size, made.kept = ctypes.sizeof(made), values
    for name, value in values.items():
        if isinstance(value, bytes | ctypes.Array):
            setattr(made, f"{name}_size", len(value))
            start: Any = value
            value = ctypes.cast(start, c_void_p).value or 0
        elif isinstance(value, ctypes.Structure):
            value = ctypes.addressof(value)
        setattr(made, name, value)
    return made


def program(code: bytes, form: str) -> Any:
    return record("code code_size format format_size", code=code, format=form.encode())


def text(made: Any, field: str) -> bytes:
    size = getattr(made, f"{field}_size")
    return ctypes.string_at(getattr(made, field), size) if size else b""


def words(made: Any, field: str) -> list[int]:
    return ctypes.cast(getattr(made, field), POINTER(c_size_t))[: getattr(made, f"{field}_size")]


class _Value(ctypes.Union):
    _fields_ = (("text", c_char_p), ("whole", c_int64), ("real", c_float), ("truth", c_bool))


class _NamedValue(ctypes.Structure):
    _anonymous_ = ("value",)
    _fields_ = (
        ("struct_size", c_size_t),
        ("extensions", c_void_p),
        ("name", c_char_p),
        ("name_size", c_size_t),
        ("type", c_int),
        ("value", _Value),
        ("value_size", c_size_t),
    )


def named_values(options: Mapping[str, str | int | float | bool]) -> Any:
    kinds = {str: (0, "text"), int: (1, "whole"), float: (3, "real"), bool: (4, "truth")}
    values = (_NamedValue * len(options))()
    for entry, (name, value) in zip(values, options.items(), strict=True):
        entry.struct_size = ctypes.sizeof(entry)
        entry.name, entry.name_size = name.encode(), len(name.encode())
        entry.type, field = kinds[type(value)]
        given = value.encode() if isinstance(value, str) else value
        setattr(entry, field, given)
        entry.value_size = len(given) if isinstance(given, bytes) else 1
    return values


class Plugin:
    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        if not hasattr(library, "GetPjrtApi"):
            raise OSError(f"{path} is not a PJRT plugin: it has no GetPjrtApi")
        library.GetPjrtApi.restype = POINTER(c_size_t)
        self._table = library.GetPjrtApi()
        major, minor = ctypes.cast(self._table, POINTER(c_int))[8:10]
        if major != 0:
            raise OSError(f"{path} has PJRT {major}.{minor}, and hlocheck knows only 0.x")
        self.extensions = self._table[1]
        self._topologies: dict[Any, int] = {}
        self.version = f"{major}.{minor}"
        self.call("Plugin_Initialize")

    def _invoke(self, function: str, values: dict[str, Any]) -> tuple[Any, int | None]:
        place, fields = _FUNCTIONS[function]
        place += _HEADER_WORDS
        if place * ctypes.sizeof(c_size_t) >= self._table[0] or not self._table[place]:
            raise PjrtError(f"UNIMPLEMENTED: the plugin has no PJRT_{function}")
        made = record(fields, **values)
        return made, ctypes.CFUNCTYPE(c_void_p, c_void_p)(self._table[place])(ctypes.byref(made))

    def call(self, function: str, **values: Any) -> Any:
        """Call a function of the API, and return its argument with the outputs filled in."""
        made, error = self._invoke(function, values)
        self.raise_any(error)
        return made

    def raise_any(self, error: int | None) -> None:
        if not error:
            return
        message = text(self._invoke("Error_Message", {"error": error})[0], "message")
        code = self._invoke("Error_GetCode", {"error": error})[0].code
        self._invoke("Error_Destroy", {"error": error})
        status = _CODES[code] if 0 <= code < len(_CODES) else f"status {code}"
        raise PjrtError(f"{status}: {message.decode(errors='replace')}")

    def numbers(self, attribute: str) -> list[int]:
        """An attribute of the plugin that is a list, or nothing."""
        made = self.call("Plugin_Attributes")
        for entry in ctypes.cast(made.values, POINTER(_NamedValue))[: made.values_size]:
            if entry.type == 2 and entry.name[: entry.name_size] == attribute.encode():
                return ctypes.cast(entry.whole, POINTER(c_int64))[: entry.value_size]
        return []

    def wait(self, event: int) -> None:
        if event:
            try:
                self.call("Event_Await", event=event)
            finally:
                self.call("Event_Destroy", event=event)

    def compile_for(self, topology: Mapping[str, str], code: Any, options: bytes) -> bytes:
        """Compile for a topology, with no client or device, and serialise the executable."""
        if (key := tuple(topology.items())) not in self._topologies:
            made = self.call(
                "TopologyDescription_Create", name=b"-", options=named_values(topology)
            )
            self._topologies[key] = made.topology
        made = self.call("Compile", topology=self._topologies[key], program=code, options=options)
        try:
            return self._serialized(made.executable)
        finally:
            self.call("Executable_Destroy", executable=made.executable)

    def _serialized(self, executable: int) -> bytes:
        made = self.call("Executable_Serialize", executable=executable)
        data = text(made, "data")
        ctypes.CFUNCTYPE(None, c_void_p)(made.deleter)(made.owner)
        return data
