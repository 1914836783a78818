"""Turns a statement into a step, or into an instruction to the scheduler."""

from typing import Any, NamedTuple

import numpy as np

from . import access
from .alu import PRED, U32, Form, operation, with_carry
from .async_copies import asynchronous_copy
from .errors import PtxError
from .floats import Array
from .operands import Reader, Step, elements, reader, writer
from .ptx import Function, Statement
from .state import WARP, Threads
from .tensor_cores import load_matrix, multiply_accumulate

_POISON = 0xDEADBEEF
"""What a shuffle reads from a thread that takes no part in it."""


class Decoded(NamedTuple):
    control: str | None
    """`branch`, `return`, `barrier`, `warp`, `call` or `trap`; None if the step is all there is."""
    step: Any
    guard: Reader | None
    target: Any = None


def _pack(statement: Statement) -> Step:
    """`mov` between a register and a vector of its parts."""
    (target, source), dtype, scope = (
        statement.operands,
        Form(statement.opcode).dtype,
        statement.scope,
    )
    names = elements(target if target[0] == "{" else source)
    part = np.dtype(f"u{dtype.itemsize // len(names)}")
    if target[0] == "{":
        read, writers = reader(scope, source, dtype), [writer(scope, name) for name in names]

        def unpack(t: Threads) -> None:
            parts = np.ascontiguousarray(read(t)).view(part).reshape(-1, len(names))
            for column, write in enumerate(writers):
                write(t, parts[:, column])

        return unpack
    write, readers = writer(scope, target), [reader(scope, name, part) for name in names]
    return lambda t: write(
        t, np.stack(np.broadcast_arrays(*(r(t) for r in readers)), 1).view(dtype)[:, 0]
    )


def _arithmetic(statement: Statement) -> Step:
    (target, *sources), scope = statement.operands, statement.scope
    carries = ".cc" in statement.opcode or statement.opcode[:5] in ("addc.", "subc.", "madc.")
    (reads, compute), sets_carry = (
        with_carry(statement.opcode) if carries else (operation(statement.opcode), False)
    )
    readers = [reader(scope, text, dtype) for text, dtype in zip(sources, reads, strict=True)]
    write = writer(scope, target)
    if carries:

        def chained(t: Threads) -> None:
            result, carry = compute(
                *(read(t) for read in readers), t.registers.get("carry", np.zeros(1, bool))
            )
            write(t, result)
            if sets_carry:
                t.assign("carry", carry)

        return chained
    if len(readers) == 2:
        first, second = readers
        return lambda t: write(t, compute(first(t), second(t)))
    return lambda t: write(t, compute(*[read(t) for read in readers]))


def _everywhere(t: Threads, value: Array) -> Array:
    return np.broadcast_to(value, (t.count,))


def _shuffle(statement: Statement, form: Form) -> Step:
    mode, (targets, *sources, _) = form.take("up down bfly idx"), statement.operands
    writers = [writer(statement.scope, name) for name in targets.split("|")]
    value_of, delta_of, limits_of = (reader(statement.scope, text, U32) for text in sources)

    def step(t: Threads) -> None:
        lane, delta, limits = (
            t.rank % WARP,
            (delta_of(t) & 31).astype(int),
            limits_of(t).astype(int),
        )
        segment = limits >> 8 & 31
        limit = lane & segment | limits & 31 & ~segment
        if mode in ("up", "down"):
            source = lane - delta if mode == "up" else lane + delta
        else:
            source = lane ^ delta if mode == "bfly" else lane & segment | delta & ~segment
        valid = source >= limit if mode == "up" else source <= limit
        thread = np.where(valid, t.numbers - lane + source, t.numbers)
        value = np.where(t.active[thread], _everywhere(t, value_of(t))[thread], np.uint32(_POISON))
        for write, result in zip(writers, (value, valid), strict=False):
            write(t, result)

    return step


def warp_bits(flags: Array) -> Array:
    """For each thread, its warp's flags as a 32-bit mask."""
    return np.repeat(np.packbits(flags, bitorder="little").view(U32), WARP)


def _vote(statement: Statement, form: Form) -> Step:
    mode, (target, source, members) = form.take("all any uni ballot"), statement.operands
    write, scope = writer(statement.scope, target), statement.scope
    flag_of, members_of = reader(scope, source, PRED), reader(scope, members, U32)

    def step(t: Threads) -> None:
        present = warp_bits(t.active) & members_of(t)
        ballot = warp_bits(t.active & flag_of(t)) & present
        results = {"all": ballot == present, "any": ballot != 0, "ballot": ballot}
        write(t, results.get(mode or "", results["all"] | ~results["any"]))

    return step


def _warp_barrier(members_of: Reader) -> Step:
    def step(t: Threads) -> None:
        if (t.active & (warp_bits(t.alive) & ~members_of(t) != 0)).any():
            raise PtxError("the simulator does not implement a barrier for a part of a warp")
        t.warp_barriers = t.active + (0 if t.warp_barriers is None else t.warp_barriers)

    return step


def _decode(function: Function, statement: Statement) -> Decoded:
    name, guard = statement.opcode.partition(".")[0], None
    if statement.guard:
        guard = reader(statement.scope, "!" * statement.negated + statement.guard, PRED)
    if name == "bra":
        target = function.labels[statement.arguments.strip()]
        landing = function.statements[target]
        returns = landing.opcode == "ret" and not landing.guard
        return Decoded("return" if returns else "branch", None, guard, target)
    if name == "ret" or (name == "exit" and function.is_kernel):
        return Decoded("return", None, guard)
    if name == "trap":
        return Decoded("trap", None, guard)
    if (
        statement.opcode in ("bar.sync", "barrier.sync", "barrier.sync.aligned")
        and len(statement.operands) == 1
    ):
        return Decoded("barrier", None, guard)
    if name == "call":
        parts = statement.operands
        results = elements(parts.pop(0)) if parts[0][0] == "(" else []
        return Decoded(
            "call", None, guard, (parts[0], elements(parts[1]) if parts[1:] else [], results)
        )
    if name in ("shfl", "vote") and (form := Form(statement.opcode)).take("sync"):
        step = (_shuffle if name == "shfl" else _vote)(statement, form)
        form.finish()
        return Decoded("warp", step, guard, reader(statement.scope, statement.operands[-1], U32))
    if statement.opcode == "bar.warp.sync":
        members_of = reader(statement.scope, statement.operands[0], U32)
        return Decoded("warp", _warp_barrier(members_of), guard, members_of)
    if name in ("ldmatrix", "mma"):
        step = (load_matrix if name == "ldmatrix" else multiply_accumulate)(statement)
        return Decoded("warp", step, guard, reader(statement.scope, "-1", U32))
    if name == "cp":
        return Decoded(None, asynchronous_copy(statement), guard)
    if name in ("membar", "fence"):  # Memory here is sequentially consistent already.
        return Decoded(None, lambda _: None, guard)
    make = {"ld": access.load, "st": access.store, "atom": access.atomic, "red": access.atomic}
    is_vector = name == "mov" and "{" in statement.arguments
    return Decoded(None, (_pack if is_vector else make.get(name, _arithmetic))(statement), guard)


def decode(function: Function, pc: int) -> Decoded:
    statement = function.statements[pc]
    try:
        decoded = function.decoded[pc] = _decode(function, statement)
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise PtxError(f"cannot read the operands of {statement.opcode}") from None
    return decoded
