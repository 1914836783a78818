"""Writes a script that shows a fault, and needs only the backend that has it.

Whatever comes from a module goes into the script as a literal, never as code.
"""

import base64
import textwrap
import zlib
from typing import Any

import numpy as np

from ...ir import HloError
from ...ir.readers.portable import flat_arguments
from ...ir.values import flatten
from ...ref.numerics import native
from ..backends import get_backend
from ..backends.base import HasScript
from ..bounds import UndecidableError
from ..bounds.interval import Interval, of
from ..evidence.expectation import Expectation
from ..evidence.policy import QUICK, Policy
from ..transform.runs import Run
from .ownership import SCRIPT_HEADER

_MOST_SHOWN = 64

_ARRAYS = """
import base64
import zlib
from math import inf, nan

import ml_dtypes
import numpy as np


def array(dtype, shape, values):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    if isinstance(values, str):
        return np.frombuffer(zlib.decompress(base64.b64decode(values)), dtype).reshape(shape)
    return np.array(values, dtype).reshape(shape)
"""

_OWN_RUNNER = """
from hlocheck import ir
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.oracle.sharded import with_copies
from hlocheck.ir.values import flatten


def run(backend, options, hlo, device_args):
    module = ir.parse(hlo)
    shape = ir.Shape.tuple_of(p.shape for p in module.entry.parameters)
    nested = [
        shape.nest(args.pop(0) if leaf.is_array else None for leaf in shape.leaves())
        for args in map(list, device_args)
    ]
    executor = with_copies(get_backend(backend, **options), module, nested)
    results = executor.run(module, nested)
    return [[x for x in flatten(result) if x is not None] for result in results]
"""

_MAIN = """
def is_wrong(got, low, high, may_be_nan):
    if got.dtype.kind == "c":
        real = is_wrong(got.real, low.real, high.real, may_be_nan)
        return real | is_wrong(got.imag, low.imag, high.imag, may_be_nan)
    got = got.astype(low.dtype)
    outside = ~((low <= got) & (got <= high))
    if low.dtype.kind != "f":
        return outside
    end = np.where(np.signbit(got), low, high)
    other_zero = (end == 0) & (np.signbit(end) != np.signbit(got))
    return np.where(np.isnan(got), ~may_be_nan, outside | ((got == 0) & other_zero))


for attempt in range(RUNS):
    for device, results in enumerate(run(**REQUEST)):
        allowed = ALLOWED[device % len(ALLOWED)]  # A sharded module gives each copy of its result.
        for n, (got, (dtype, low, high, may_be_nan)) in enumerate(zip(results, allowed)):
            place = f"result {n} on device {device}, run {attempt + 1}"
            if (got.dtype.name, got.shape) != (dtype, low.shape):
                raise SystemExit(f"WRONG: {place} is {got.dtype}{got.shape}, not {dtype}")
            wrong = np.argwhere(np.atleast_1d(is_wrong(got, low, high, may_be_nan)))
            if len(wrong):
                at = tuple(wrong[0].tolist())[: got.ndim]
                raise SystemExit(
                    f"WRONG: {len(wrong)} of {got.size} elements of {place}; "
                    f"at {list(at)}, got {got[at]}, allowed {low[at]} to {high[at]}"
                )
print("right")
"""


def _array_literal(x: Any) -> str:
    plain = native(x)
    # Decimals would lose the sign and payload of a NaN, and the signed zeros of a complex number.
    if x.size <= _MOST_SHOWN and plain.dtype.kind != "c" and not np.isnan(plain).any():
        values = repr(plain.ravel().tolist())
    else:
        values = repr(base64.b64encode(zlib.compress(x.tobytes())).decode())
    return f"array({x.dtype.name!r}, {list(x.shape)}, {values})"


def _literal(value: Any, indent: str = "") -> str:
    inner = indent + "    "
    if isinstance(value, np.ndarray | np.generic):
        return _array_literal(np.asarray(value))
    if isinstance(value, dict) and value:
        rows = (f"{inner}{str(k)!r}: {_literal(v, inner)},\n" for k, v in value.items())
        return f"{{\n{''.join(rows)}{indent}}}"
    if isinstance(value, list | tuple) and any(not isinstance(v, int | str) for v in value):
        return f"[\n{''.join(f'{inner}{_literal(v, inner)},{chr(10)}' for v in value)}{indent}]"
    if isinstance(value, str) and "\n" in value and value.isascii():
        block = f'r"""\n{value}\n"""'
        if '"""' not in value and value.replace("\n", "").isprintable():
            return block
    return ascii(value) if isinstance(value, str | int | float | list | tuple | dict) else "None"


def _allowed(bounds: list[Any]) -> list[Any]:
    def row(x: Interval) -> list[Any]:
        return [x.type.dtype.name, *map(np.asarray, x.planes)]

    return [[row(of(x)) for x in flatten(own) if x is not None] for own in bounds]


def standalone_script(run: Run, backend: str, runs: int = 1, policy: Policy = QUICK) -> str:
    """Returns a script that prints `right` or fails, or "" if the backend cannot take the run."""
    executor = get_backend(backend, **run.options)
    try:
        expected = Expectation(run.module, run.device_args, executor.profile, policy)
        allowed = _allowed(expected.bounds)
        if isinstance(executor, HasScript):
            runner, request, environment = executor.script(run.module, run.device_args)
        else:
            arrays = [flat_arguments(args) for args in run.device_args]
            options = {
                k: v for k, v in run.options.items() if isinstance(v, str | int | float | tuple)
            }
            request = {
                "backend": backend,
                "options": options,
                "hlo": str(run.module),
                "device_args": arrays,
            }
            runner, environment = _OWN_RUNNER, {}
    except (HloError, UndecidableError):
        return ""
    header = textwrap.dedent(f"""\
        {SCRIPT_HEADER} It prints "right", or says what is wrong and fails.
        # Found on {executor.device!a}.
        import os

        os.environ.update({environment!a})
        """)
    data = (
        f"REQUEST = {_literal(request)}\n\n"
        "# For each device and each result: its type, the least and greatest values that a right\n"
        "# implementation may give, and where it may give NaN.\n"
        f"ALLOWED = {_literal(allowed)}\nRUNS = {runs}\n"
    )
    return "\n\n".join(part.strip("\n") + "\n" for part in (header, _ARRAYS, data, runner, _MAIN))
