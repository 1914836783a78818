"""XLA's protocol buffers, as the library that wrote them describes them."""

import mmap
import re
import struct
from collections.abc import Iterator
from typing import Any

import cramjam
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
_RIEGELI_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_LAST_DESCRIPTOR_FIELD = 14


def _varint(data: Any, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1


def _descriptor_at(data: Any, start: int) -> bytes:
    """Nothing marks its end, but a descriptor's fields are written in rising order."""
    position, last = start, 0
    while True:
        number, kind = data[position] >> 3, data[position] & 7
        if not max(last, 1) <= number <= _LAST_DESCRIPTOR_FIELD or kind not in (0, 2):
            return data[start:position]
        size, position = _varint(data, position + 1)
        position, last = position + size * (kind == 2), number


class Messages:
    """Makes messages by name. A library holds the descriptor of each file that it was built with,
    so names are all that must stay the same between versions of XLA."""

    def __init__(self, library: str, *files: str) -> None:
        self._pool, self._added = descriptor_pool.DescriptorPool(), set()
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            # The linker keeps them together, which saves searching the whole library for each.
            near = max(0, data.find(b"\n\x12xla/xla_data.proto\x12") - (32 << 20))
            self._starts = {
                found[2].decode(): found.start()
                for found in re.compile(rb"\n(.)([\w/]+\.proto)\x12", re.S).finditer(
                    data, near, near + (64 << 20)
                )
                if found[1][0] == len(found[2])
            }
            for name in files:
                self._add(data, name)

    def _add(self, data: Any, name: str) -> None:
        if name in self._added:
            return
        if name not in self._starts:
            raise OSError(f"the plugin does not describe {name}, so its output cannot be read")
        file = descriptor_pb2.FileDescriptorProto.FromString(
            _descriptor_at(data, self._starts[name])
        )
        for dependency in file.dependency:
            self._add(data, dependency)
        self._pool.Add(file)
        self._added.add(name)

    def __call__(self, name: str, **fields: Any) -> Any:
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))(**fields)

    def read(self, name: str, data: bytes) -> Any:
        """XLA may split a message into records, of which the first says how to join the rest."""
        manifest, whole = self("xla.SplitProtoManifest"), self(name)
        if not data.startswith(_RIEGELI_SIGNATURE):
            return whole.FromString(data)
        first, *parts = _riegeli_records(data)
        manifest.ParseFromString(first)
        for record, part in zip(manifest.records, parts, strict=True):
            if record.HasField("proto_merge_record"):
                whole.MergeFromString(part)
            else:
                _override(whole, record.field_override_record.field_path, part)
        return whole


def _override(message: Any, path: Any, value: bytes) -> None:
    *outer, last = path
    for part in outer:
        message = getattr(message, message.DESCRIPTOR.fields_by_number[part.field_number].name)
        if index := part.WhichOneof("index"):
            message = message[getattr(part, index)]
    name = message.DESCRIPTOR.fields_by_number[last.field_number].name
    if index := last.WhichOneof("index"):
        getattr(message, name)[getattr(last, index)] = value
    else:
        setattr(message, name, value)


def _decompressed(data: bytes, method: int) -> bytes:
    if not method:
        return data
    unpack = {
        "s": cramjam.snappy.decompress_raw,
        "b": cramjam.brotli.decompress,
        "z": cramjam.zstd.decompress,
    }[chr(method)]
    return bytes(unpack(data[_varint(data, 0)[1] :]))


def _riegeli_records(file: bytes) -> Iterator[bytes]:
    data = b"".join(file[n + _BLOCK_HEADER : n + _BLOCK] for n in range(0, len(file), _BLOCK))
    position = 0
    while position < len(data):
        size, kind = struct.unpack_from("<8xQ8xc", data, position)
        chunk = data[position + _CHUNK_HEADER : position + _CHUNK_HEADER + size]
        position += _CHUNK_HEADER + size
        if kind == b"r":
            length, start = _varint(chunk, 1)
            sizes = _decompressed(chunk[start : start + length], chunk[0])
            values, at, offset = _decompressed(chunk[start + length :], chunk[0]), 0, 0
            while at < len(sizes):
                count, at = _varint(sizes, at)
                yield values[offset : offset + count]
                offset += count
