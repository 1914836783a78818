# A reproducer made by hlocheck. It prints "right", or says what is wrong and fails.
# Found on 'PTX simulator'.
import os

os.environ.update({})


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


REQUEST = {
    'backend': 'gpu',
    'options': {
        'device': 'simulator',
    },
    'hlo': r"""
HloModule main

ENTRY %main {
  %x = f32[2] parameter(0)
  ROOT %y = f32[2] negate(%x)
}

""",
    'device_args': [
        [
            array('float32', [2], [1.0, 2.0]),
        ],
    ],
}

# For each device and each result: its type, the least and greatest values that a right
# implementation may give, and where it may give NaN.
ALLOWED = [
    [
        [
            'float32',
            array('float64', [2], [-1.0, -2.0]),
            array('float64', [2], [-1.0, -2.0]),
            array('bool', [2], [False, False]),
        ],
    ],
]
RUNS = 1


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
