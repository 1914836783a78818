"""`wgmma`, in which four warps multiply matrices from shared memory in the background."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ..checks.conflicts import START
from ..errors import PtxError, SanitizerError
from ..ptx.forms import DTYPES, PRED, U8, U32, Form
from ..ptx.parser import Statement, integer_literal
from .access import fetch
from .arithmetic.floats import Array
from .memory import swizzled
from .operands import Reader, Step, elements, reader, writer
from .state import WARP, Threads
from .tensor_cores import Arithmetic, fragment_words

_GROUP, _ROWS, _DEPTH_BYTES, _CHUNK = 4 * WARP, 64, 32, 16
_SWIZZLES = (0, 128, 64, 32)
_U64 = np.dtype(np.uint64)
_STEPS_PER_COLUMN = 4
"""What one costs the simulator, in ordinary instructions."""


@dataclass
class PendingProduct:
    """The registers that a `wgmma` holds until its threads wait for it."""

    threads: Array
    groups: Array
    statement: Statement
    accumulators: set[str]
    factors: set[str]
    copies: set[str] = field(default_factory=set)
    """Compilers move accumulators about before the wait, and the assembler undoes that."""


def _registers(statement: Statement) -> tuple[set[str], set[str]]:
    """Those that it may write, and those that it reads."""
    first, *rest = statement.operands or [""]
    targets, sources = map(statement.scope.registers_in, (first, " ".join(rest)))
    if statement.opcode.startswith("wgmma"):
        return set(), sources
    return (set(), targets | sources) if first[:1] == "[" else (targets, sources)


def require_free_registers(t: Threads, threads: Array) -> None:
    known, position = t.statement.scope.accessors, t.statement.position
    targets, sources = known.get(position) or known.setdefault(position, _registers(t.statement))
    for product in t.products:
        reads = not (
            product.accumulators.isdisjoint(sources) and product.copies.isdisjoint(sources)
        )
        writes = not (
            product.accumulators.isdisjoint(targets) and product.factors.isdisjoint(targets)
        )
        if not (reads or writes or targets & product.copies):
            continue
        if not (both := threads & product.threads).any():
            continue
        if reads and t.statement.opcode.startswith("mov"):
            product.copies |= targets
        elif reads or writes:
            raise SanitizerError(
                "race",
                f"{t.describe(both.argmax())} {'reads' if reads else 'writes'} a register of the "
                f"wgmma at line {product.statement.place.line}, which it has not waited for",
            )
        else:
            product.copies -= targets


def _require_whole_groups(t: Threads) -> None:
    present = np.bincount(t.running - t.rank[t.running] % _GROUP)
    if (present % _GROUP).any():
        count = present[(present % _GROUP).argmax()]
        raise SanitizerError("barrier", f"only {count} threads of a warpgroup came")


@lru_cache(maxsize=256)
def _layout(fields: int, rows: int, transposed: bool) -> Array:
    """The offset of each 16 bytes of a matrix, from its descriptor's strides and swizzle."""
    leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (16, 32))
    swizzle = _SWIZZLES[fields >> 62]
    if fields >> 49 & 7:
        raise PtxError("the simulator does not implement a matrix descriptor's base offset")
    pitch = swizzle or _CHUNK
    if not transposed:
        row, chunk = np.ogrid[:rows, : _DEPTH_BYTES // _CHUNK]
        return row % 8 * pitch + row // 8 * stride + chunk * (_CHUNK if swizzle else leading)
    k, chunk = np.ogrid[: _DEPTH_BYTES // 2, : rows * 2 // _CHUNK]  # Only 16-bit types can be.
    across, down = (leading, stride) if swizzle else (stride, leading)
    atom, within = np.divmod(chunk * _CHUNK, pitch)
    return within + atom * across + k % 8 * pitch + k // 8 * down


def _shared_words(t: Threads, descriptor_of: Reader, rows: int, transposed: bool) -> Array:
    """Each warpgroup's matrix, as rows of eight words along the summed dimension."""
    descriptors = t.of_active(descriptor_of(t)).reshape(-1, _GROUP)
    fields = descriptors >> 16 << 16
    if (descriptors != descriptors[:, :1]).any():
        raise SanitizerError("barrier", "the threads of a warpgroup give different descriptors")
    if (fields != fields[0, 0]).any():
        raise PtxError("the simulator does not implement a layout that differs between warpgroups")
    starts = t.shared_addresses((descriptors[:, 0] & 0x3FFF).astype(np.int64) << 4)
    layout = _layout(int(fields[0, 0]), rows, transposed).ravel()
    addresses = swizzled(starts[:, None] + layout, _SWIZZLES[int(fields[0, 0]) >> 62]).ravel()
    # Any of the four warps may be the first to read. One thread stands for them, with a clock
    # that holds only what all four know.
    threads, known = t.running[::_GROUP], t.clocks.known
    warps = (threads // WARP)[:, None] + np.arange(4)
    t.clocks.known = known.copy()
    t.clocks.known[warps[:, 0]] = known[warps].min(1)
    with t.transfers("wgmma", "wgmma"):
        data = fetch(t, addresses, np.repeat(threads, layout.size), U8, _CHUNK, "shared", START)
    t.clocks.known = known
    if transposed:
        data = data.view(np.uint16).reshape(-1, _DEPTH_BYTES // 2, rows).swapaxes(1, 2).copy()
    return data.reshape(starts.size, rows, -1).view(U32)


def _multiply(statement: Statement, form: Form) -> Step:
    scope, (targets, a_text, b_text, adds, *numbers) = statement.scope, statement.operands
    if len(form.types) != 3:
        raise form.unknown()
    arithmetic, names, a_names = Arithmetic(form, *form.types), elements(targets), elements(a_text)
    columns, in_registers = 2 * len(names) * arithmetic.per_register, a_text[0] == "{"
    form.require(f"m{_ROWS}n{columns}k{_DEPTH_BYTES // DTYPES[form.types[1]].itemsize}")
    form.finish(types=3)
    settings = [integer_literal(text) for text in numbers]
    scales = 0 if arithmetic.is_integer else 2
    layouts = (2 - in_registers) * (form.types[1] in ("f16", "bf16"))
    if len(settings) != scales + layouts or not set(settings[:scales]) <= {1, -1}:
        raise form.unknown()
    sign, (a_transposed, b_transposed) = np.prod(settings[:scales]), [0, 0, *settings[scales:]][-2:]
    a = [reader(scope, name, U32 if in_registers else _U64) for name in a_names]
    b, adds_of = reader(scope, b_text, _U64), reader(scope, adds, PRED)
    totals, writers = [reader(scope, n, U32) for n in names], [writer(scope, n) for n in names]
    held = scope.registers_in(targets), scope.registers_in(a_text if in_registers else "")

    def step(t: Threads) -> None:
        _require_whole_groups(t)
        if not t.committed("wgmma.fence")[t.running].all():
            raise SanitizerError("race", "a wgmma uses registers with no wgmma.fence before it")
        t.steps += _STEPS_PER_COLUMN * columns
        left = (
            fragment_words(t, a, 2).reshape(-1, _ROWS, _DEPTH_BYTES // 4)
            if in_registers
            else _shared_words(t, a[0], _ROWS, bool(a_transposed))
        )
        product = arithmetic.product(left, _shared_words(t, b, columns, bool(b_transposed))) * sign
        before = np.stack([t.of_active(read(t)) for read in totals])
        before[:, ~t.of_active(adds_of(t))] = 0
        after = arithmetic.accumulated(product.reshape(-1, 16, columns), before)
        for write, total in zip(writers, after, strict=True):
            write(t, t.spread(total))
        t.products.append(PendingProduct(t.active, t.committed("wgmma"), statement, *held))

    return step


def _wait(t: Threads, groups_left: int) -> None:
    first_left = np.where(t.active, t.committed("wgmma") - groups_left, 0)
    for product in t.products:
        product.threads = product.threads & (product.groups >= first_left)
    t.products = [product for product in t.products if product.threads.any()]
    # One warp's wait ends the reads of all four, so one thread may then hand the memory back.
    for group in np.unique(t.rank[t.running] // _GROUP).tolist():
        limit, agent = first_left * (t.rank // _GROUP == group), ("warpgroup", group)
        time = t.finish_transfers("wgmma", lambda x, n=limit: x.groups < n[x.access.threads], agent)
        clocks = t.clocks.nothing()
        clocks[:, t.clocks.column(agent)] = time
        t.clocks.acquire(t.running[t.rank[t.running] // _GROUP == group], clocks)


def warpgroup_instruction(statement: Statement) -> Step:
    form = Form(statement.opcode)
    form.require("sync", "aligned")
    action = form.one_of("mma_async fence commit_group wait_group")
    if action == "mma_async":
        return _multiply(statement, form)
    form.finish(types=0)
    if action == "wait_group":
        groups_left = integer_literal(statement.operands[0])
        return lambda t: _wait(t, groups_left)
    return lambda t: t.commit("wgmma.fence" if action == "fence" else "wgmma")
