"""Reads the arguments and the result that XLA recorded beside a module, in a snapshot."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..module import Module
from ..shapes import Shape
from .mlir import imported

# The numbers of LiteralProto's fields, by element type. Most hold little-endian elements, whether
# they are declared as bytes or as packed numbers; the wide integers are varints.
_RAW_FIELDS = {
    "pred": 2, "u8": 3, "f32": 8, "f64": 9, "f16": 11, "c64": 12, "bf16": 13, "s8": 15, "u16": 16,
    "s16": 17, "c128": 18, "f8e5m2": 19, "f8e4m3fn": 20, "s4": 21, "u4": 22, "f8e4m3b11fnuz": 23,
    "f8e5m2fnuz": 24, "f8e4m3fnuz": 25, "s2": 26, "u2": 27, "f8e4m3": 28, "f8e3m4": 29, "s1": 30,
    "u1": 31, "f4e2m1fn": 32, "f8e8m0fnu": 33, "f6e3m2fn": 35, "f6e2m3fn": 36,
}  # fmt: skip
_VARINT_FIELDS = {
    "s32": (4, "int32"),
    "s64": (5, "int64"),
    "u32": (6, "uint32"),
    "u64": (7, "uint64"),
}
# The parts of XLA's schema that are read: each field's number and type, with `*` if it repeats.
_SCHEMA = {
    "Layout": {"minor_to_major": (1, "*int64")},
    "Shape": {"dimensions": (3, "*int64"), "layout": (5, "Layout")},
    "Literal": {
        "shape": (1, "Shape"),
        "tuple_literals": (10, "*Literal"),
        **{name: (number, "bytes") for name, number in _RAW_FIELDS.items()},
        **{name: (number, f"*{kind}") for name, (number, kind) in _VARINT_FIELDS.items()},
    },
    "Snapshot": {"arguments": (2, "*Literal"), "result": (3, "Literal"), "platform": (4, "string")},
    "Inputs": {"arguments": (1, "*Literal")},
    "UnoptimizedSnapshot": {"partitions": (2, "*Inputs")},
}


class Snapshot(NamedTuple):
    device_args: list[list[Any]]
    result: Any = None
    """It is None in a snapshot of the unoptimised module, which holds only the arguments."""
    platform: str = ""
    """XLA's name for where it ran, such as `cpu`. It may be empty."""


@cache
def _message_class(name: str) -> Any:
    descriptors, pools, factory = (
        imported(f"google.protobuf.{part}", "reading a snapshot")
        for part in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="snapshot.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, spelled) in fields.items():
            kind, label = spelled.lstrip("*"), "REPEATED" if "*" in spelled else "OPTIONAL"
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=f"LABEL_{label}", **typed)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _value(literal: Any, shape: Shape) -> Any:
    """Read a literal, or raise ValueError if it does not have this shape."""
    if shape.is_tuple:
        pairs = zip(literal.tuple_literals, shape.elements, strict=True)
        return tuple(_value(part, element) for part, element in pairs)
    if not shape.is_array:
        return None
    if tuple(literal.shape.dimensions) != shape.dims:
        raise ValueError(f"it has an array of {list(literal.shape.dimensions)} for {shape}")
    stored, element = getattr(literal, shape.type.name), shape.type
    if not isinstance(stored, bytes):
        flat = np.array(stored, element.dtype)
    # Each element takes a byte, and is sign-extended.
    elif 1 < element.bits < 8 or element.name in ("s1", "u1"):
        flat = (np.frombuffer(stored, np.uint8) & (1 << element.bits) - 1).view(element.dtype)
    else:
        flat = np.frombuffer(stored, element.dtype)
    if flat.size != shape.size:
        raise ValueError(f"it has {flat.size:,} elements of type {element} for {shape}")
    order = list(literal.shape.layout.minor_to_major)[::-1] or list(range(shape.rank))
    stored_dims = [shape.dims[axis] for axis in order]
    return flat.reshape(stored_dims).transpose(np.argsort(order).tolist()).copy()


def _arguments(literals: Any, module: Module) -> list[Any]:
    parameters = module.entry.parameters
    if len(literals) != len(parameters):
        raise ValueError(f"it has {len(literals)} arguments for {len(parameters)} parameters")
    return [_value(x, parameter.shape) for x, parameter in zip(literals, parameters, strict=True)]


def read_snapshot(data: bytes, file: str, depth: int, module: Module) -> Snapshot | None:
    """Return the run that a serialised proto records, or None if it holds only a module.

    `depth` is how many messages deep the module lies: 2 in an HloSnapshot, and 1 in an HloProto or
    an HloUnoptimizedSnapshot.
    """
    damage = imported("google.protobuf.message", "reading a snapshot").DecodeError
    try:
        if depth == 2:
            found = _message_class("Snapshot").FromString(data)
            if not found.HasField("result"):
                return Snapshot([_arguments(found.arguments, module)]) if found.arguments else None
            result = _value(found.result, module.entry.root.shape)
            return Snapshot([_arguments(found.arguments, module)], result, found.platform.lower())
        partitions = (
            depth == 1 and _message_class("UnoptimizedSnapshot").FromString(data).partitions
        )
        return (
            Snapshot([_arguments(x.arguments, module) for x in partitions]) if partitions else None
        )
    except (damage, ValueError, IndexError) as error:
        raise InputError(
            f"the arrays in the snapshot {file} do not fit {module.name}: {error}"
        ) from None
