"""`wmma`, the older interface to tensor cores, which loads and stores its own fragments.

The manual does not say which lane holds which element. Here fragments are tiles as in `mma`.
"""

import re
from functools import cache

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import DTYPES, F64, U32, Form
from ..ptx.program import Immediate, Operand, Statement
from .addressing import fetch, put
from .arithmetic import floats
from .arithmetic.floats import Array
from .arithmetic.matrix_units import MatrixUnit
from .events import READ, WRITE, Manner, WarpBarrier
from .operands import Step, address_reader, reader, readers, writers
from .state import WARP, Threads
from .tensor_cores import STEPS_PER_MMA, require_whole_warps

_SHAPES = "m16n16k16 m8n32k16 m32n8k16 m16n16k8 m8n8k4"


@cache
def _places(rows: int, columns: int, run: int) -> tuple[Array, Array]:
    """The row and the column of each lane's elements, which come in runs of neighbours."""
    lane, across, down, within = np.ogrid[:WARP, : columns // (4 * run), : rows // 8, :run]
    both = np.broadcast_arrays(8 * down + lane // 4, (4 * across + lane % 4) * run + within)
    return both[0].reshape(WARP, -1), both[1].reshape(WARP, -1)


class _Fragment:
    """One of the matrices `a`, `b`, `c` and `d`. The rows of `b` run along the summed dimension."""

    def __init__(self, role: str, shape: str, kind: str, registers: Operand) -> None:
        m, n, k = map(int, re.findall(r"\d+", shape))
        self.dims = {"a": (m, k), "b": (n, k)}.get(role, (m, n))
        self.dtype, self._registers = np.dtype(f"u{DTYPES[kind].itemsize}"), registers
        self._word = self.dtype if kind == "f64" else U32
        self.places = _places(*self.dims, max(4 // self.dtype.itemsize, 1) if role in "ab" else 2)

    def read(self, t: Threads) -> Array:
        """Gives a row of elements for each active thread."""
        words = np.stack([t.of_active(read(t)) for read in readers(self._registers, self._word)], 1)
        return words.view(self.dtype)[:, : self.places[0].shape[1]]

    def write(self, t: Threads, elements: Array) -> None:
        """An f16 factor has more registers than it needs, and repeats itself in them."""
        words = t.spread(np.ascontiguousarray(elements).view(self._word))
        for n, write in enumerate(writers(self._registers)):
            write(t, words[:, n % words.shape[1]])

    def matrices(self, t: Threads) -> Array:
        found = np.empty((t.running.size // WARP, *self.dims), self.dtype)
        found[:, *self.places] = self.read(t).reshape(len(found), WARP, -1)
        return found


def _move(statement: Statement, form: Form, shape: str, loads: bool) -> Step:
    role, layout = form.one_of("a b c" if loads else "d"), form.one_of("row col")
    space = form.take("global shared shared::cta")
    form.finish()
    registers, address = statement.operands[:2] if loads else statement.operands[1::-1]
    fragment = _Fragment(role, shape, form.types[0], registers)
    is_transposed, size = (layout == "col") != (role == "b"), fragment.dtype.itemsize
    major, minor = fragment.places[::-1] if is_transposed else fragment.places
    stride = (*statement.operands, Immediate(fragment.dims[not is_transposed]))[2]
    addresses_of, strides_of = address_reader(address), reader(stride, U32)
    manner = Manner(READ if loads else WRITE, space and space.partition(":")[0], team=WARP)

    def step(t: Threads) -> None:
        require_whole_warps(t)
        starts, strides = (
            x.reshape(-1, WARP, 1) for x in (addresses_of(t), t.of_active(strides_of(t)))
        )
        if (starts != starts[:, :1]).any() or (strides != strides[:, :1]).any():
            raise SanitizerError("barrier", "the lanes of a warp name different matrices")
        if (starts % 16).any() or (strides * size % 16).any():
            raise SanitizerError(
                "alignment", "the rows of a matrix must start at multiples of 16 bytes"
            )
        addresses = (starts + (major * strides + minor) * size).ravel()
        threads = np.repeat(t.running, major.shape[1])
        if loads:
            found = fetch(t, addresses, threads, fragment.dtype, 1, manner)
            fragment.write(t, found.reshape(t.running.size, -1))
        else:
            t.emit(WarpBarrier())  # Its lanes meet first, so a warp may update a matrix in place.
            put(t, addresses, threads, fragment.read(t).reshape(-1, 1), manner._replace(team=1))

    return step


def _multiply(statement: Statement, form: Form, shape: str) -> Step:
    form.require("row col", "row col")
    kinds = form.types if form.types[2:] else [form.types[0], "f16", "f16", form.types[1]]
    d, a, b, c = (
        _Fragment(*x) for x in zip("dabc", [shape] * 4, kinds, statement.operands, strict=True)
    )
    is_double, mode = kinds[0] == "f64", form.take("rn rz rm rp") or "rn"
    saturates = kinds[0] == "s32" and bool(form.take("satfinite"))
    unit = None if is_double else MatrixUnit(statement, kinds[0], kinds[1], kinds[2], saturates)
    if form.modifiers or kinds[0] != kinds[3]:
        raise form.unknown()

    def step(t: Threads) -> None:
        require_whole_warps(t)
        t.steps += 2 * STEPS_PER_MMA
        left, right, total = a.matrices(t), b.matrices(t), c.matrices(t)
        if unit:
            total = unit.multiply(left.view(U32), right.view(U32), total)
        else:
            for k in range(left.shape[2]):
                terms = left[:, :, None, k], right[:, None, :, k], total
                x, y, z = (term.view(F64) for term in np.broadcast_arrays(*terms))
                total = floats.fma(x.ravel(), y.ravel(), z.ravel(), mode).reshape(total.shape)
        d.write(t, total[:, *d.places].reshape(t.running.size, -1))

    return step


def warp_matrix_instruction(statement: Statement) -> Step:
    form = Form(statement.opcode)
    form.require("sync", "aligned")
    action, shape = form.one_of("load store mma"), form.one_of(_SHAPES)
    if action == "mma":
        return _multiply(statement, form, shape)
    return _move(statement, form, shape, action == "load")
