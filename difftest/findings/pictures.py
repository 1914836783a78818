"""Maps where the wrong elements of a result lie."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ir.values import flatten
from ...ref.numerics import Array
from ..backends import Backend
from ..bounds import result_bounds
from ..bounds.interval import of
from ..evidence.compare import wrong_elements
from ..evidence.policy import BOUNDS
from ..judging import judge
from ..transform.runs import Run

_MOST_ROWS, _MOST_COLUMNS = 48, 64
_MOST_PICTURES = 4


def _as_matrix(wrong: Array) -> tuple[Array, str]:
    """1 where wrong, 0 where right, and NaN past the end."""
    dims = [size for size in wrong.shape if size > 1]
    if len(dims) > 1:
        note = "the last dimension across, the others down"
        return wrong.reshape(-1, dims[-1]).astype(float), note
    width = min(wrong.size, _MOST_COLUMNS * math.ceil(wrong.size / _MOST_COLUMNS / _MOST_ROWS))
    padded = np.append(wrong.ravel(), np.full(-wrong.size % width, np.nan))
    return padded.reshape(-1, width), f"in lines of {width}" * (wrong.size > width)


def picture_of(where: str, wrong: Array) -> dict[str, Any]:
    """Each character of `rows` is a block: `.` none wrong, `+` some, `#` all, a space nothing."""
    matrix, note = _as_matrix(wrong)
    block = [math.ceil(matrix.shape[0] / _MOST_ROWS), math.ceil(matrix.shape[1] / _MOST_COLUMNS)]
    counts = np.stack([matrix == 1, matrix == 0]).astype(int)
    for axis, step in enumerate(block, start=1):
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], step), axis)
    cells = np.array(list(" .#+"))[2 * (counts[0] > 0) + (counts[1] > 0)]
    scale = f"each cell is {block[0]}×{block[1]} elements" * (block != [1, 1])
    return {
        "where": where,
        "shape": list(wrong.shape),
        "wrong": int(wrong.sum()),
        "note": "; ".join(filter(None, [note, scale])),
        "rows": ["".join(row) for row in cells],
    }


def _masks(bounds: Sequence[Any], results: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    for device, (allowed, result) in enumerate(zip(bounds, results, strict=False)):
        for n, (bound, value) in enumerate(zip(flatten(allowed), flatten(result), strict=False)):
            if bound is None:
                continue
            x, actual = of(bound), np.asarray(value)
            if (actual.shape, actual.dtype) == (x.shape, x.type.dtype):
                with np.errstate(all="ignore"):
                    wrong = np.asarray(wrong_elements(x, actual))
                yield f"result {n}{f' on device {device}' * (len(bounds) > 1)}", wrong


def pictures_of(run: Run, backend: Backend, prefix: str = "") -> list[dict[str, Any]]:
    """Run it again, and map the arrays that come out wrong."""
    results = judge(run.module, run.device_args, backend, BOUNDS).results
    if results is None:
        return []
    bounds = result_bounds(run.module, run.device_args, backend.profile)
    masks = [(where, wrong) for where, wrong in _masks(bounds, results) if wrong.any()]
    return [picture_of(prefix + where, wrong) for where, wrong in masks[:_MOST_PICTURES]]
