"""Messages between hlocheck and a worker: a line of JSON, then the bytes of its arrays."""

import json
import math
from typing import IO, Any

import ml_dtypes
import numpy as np


def send(stream: IO[bytes], message: Any) -> None:
    buffers = []

    def describe(array: np.ndarray[Any, Any]) -> Any:
        buffers.append(array.tobytes())
        return {"__array__": array.dtype.name, "shape": array.shape}

    stream.write(json.dumps(message, default=describe).encode() + b"\n")
    stream.writelines(buffers)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other side has gone."""

    def restore(item: dict[str, Any]) -> Any:
        if "__array__" not in item:
            return item
        dtype = np.dtype(getattr(ml_dtypes, item["__array__"], item["__array__"]))
        size = math.prod(item["shape"]) * dtype.itemsize
        data = bytearray(stream.read(size))
        if len(data) < size:
            raise EOFError
        return np.frombuffer(data, dtype).reshape(item["shape"])

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=restore)
