"""Messages between hlocheck and a worker: a line of JSON, then the bytes of its arrays."""

import json
from typing import IO, Any

import ml_dtypes
import numpy as np


def send(stream: IO[bytes], message: Any) -> None:
    buffers = []

    def describe(value: Any) -> Any:
        is_bytes = isinstance(value, bytes)
        array = np.frombuffer(value, np.uint8) if is_bytes else np.asarray(value, order="C")
        buffers.append(array.reshape(-1).view(np.uint8).data)
        return {"__array__": array.dtype.name, "shape": array.shape, "is_bytes": is_bytes}

    stream.write(json.dumps(message, default=describe).encode() + b"\n")
    stream.writelines(buffers)
    stream.flush()


def receive(stream: Any) -> Any:
    """Read one message, or raise EOFError if the other side has gone."""

    def restore(item: dict[str, Any]) -> Any:
        if "__array__" not in item:
            return item
        array = np.empty(item["shape"], getattr(ml_dtypes, item["__array__"], item["__array__"]))
        if stream.readinto(array.reshape(-1).view(np.uint8)) < array.nbytes:
            raise EOFError
        return array.tobytes() if item["is_bytes"] else array

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=restore)
