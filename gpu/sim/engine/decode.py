"""Turns a statement into a step, or into an instruction to the scheduler."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..errors import PtxError
from ..ptx.forms import PRED, U32, Form
from ..ptx.parser import Function, Statement
from . import access
from .arithmetic.operations import comparison, operation, with_carry
from .async_copies import asynchronous_copy
from .barriers import Wait, mbarrier, named_barrier
from .bulk_copies import bulk_copy
from .lanes import AMONG_MEMBERS, warp_barrier
from .operands import Reader, Step, elements, reader, writer
from .state import Threads
from .tensor_cores import move_matrix, multiply_accumulate, transpose_matrix
from .warpgroups import warpgroup_instruction

_NO_EFFECT = re.compile(
    # Memory here is sequentially consistent already, and kernels run one after another.
    r"membar\.(cta|gl|sys)|fence(\.(sc|acq_rel|acquire|release))?\.(cta|cluster|gpu|sys)"
    r"|fence\.mbarrier_init\.release\.cluster|griddepcontrol\.(wait|launch_dependents)"
    r"|prefetch(\.(global|const|param))?\.(L1|L2|tensormap)|setmaxnreg\.(inc|dec)\.sync\.aligned\.u32"
)
_PROXY_FENCE = re.compile(r"fence\.proxy\.async(?:\.(global)|\.(shared)::(?:cta|cluster))?")
_BARRIER = re.compile(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive)(\.aligned)?")
_CONTROL = frozenset("bra brx ret exit trap call bar barrier".split())
_MEMORY = {"ld": access.load, "st": access.store, "atom": access.atomic, "red": access.atomic}
_WARP_WIDE = {
    "ldmatrix": move_matrix,
    "stmatrix": move_matrix,
    "movmatrix": transpose_matrix,
    "mma": multiply_accumulate,
}


class Decoded(NamedTuple):
    control: str | None
    """`branch`, `switch`, `return`, `barrier`, `warp`, `warpgroup`, `wait`, `call` or `trap`; None
    if the step is all there is."""
    step: Any
    guard: Reader | None
    target: Any = None
    wait: Wait | None = None


def _pack(statement: Statement) -> Step:
    """`mov` between a register and a vector of its parts."""
    (target, source), dtype, scope = (
        statement.operands,
        Form(statement.opcode).dtype,
        statement.scope,
    )
    names = elements(target if target[0] == "{" else source)
    if statement.opcode not in ("mov.b16", "mov.b32", "mov.b64"):
        raise Form(statement.opcode).unknown()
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
    arguments = statement.arguments
    if "|" in arguments:
        statement = statement._replace(arguments=re.sub(r"\s*\|\s*", "|", arguments))
    (target, *sources), scope = statement.operands or [""], statement.scope
    if not sources:
        raise Form(statement.opcode).unknown()
    carries = ".cc" in statement.opcode or statement.opcode[:5] in ("addc.", "subc.", "madc.")
    writers = [writer(scope, name) for name in target.split("|")]
    if statement.opcode.startswith(("setp.", "set.")):
        (reads, compute), sets_carry = comparison(statement.opcode, len(writers)), False
    else:
        (reads, compute), sets_carry = (
            with_carry(statement.opcode) if carries else (operation(statement.opcode), False)
        )
    readers = [reader(scope, text, dtype) for text, dtype in zip(sources, reads, strict=True)]
    if len(writers) == 2 and statement.opcode.startswith("setp."):

        def both(t: Threads) -> None:
            for write, flags in zip(writers, compute(*(r(t) for r in readers)), strict=True):
                write(t, flags)

        return both
    (write,) = writers
    if carries:

        def chained(t: Threads) -> None:
            result, carry = compute(
                *(read(t) for read in readers), t.registers.get("carry", np.zeros(1, bool))
            )
            write(t, result)
            if sets_carry:
                t.assign("carry", carry)

        return chained
    if len(readers) == 1:
        (only,) = readers
        return lambda t: write(t, compute(only(t)))
    if len(readers) == 3:
        a, b, c = readers
        return lambda t: write(t, compute(a(t), b(t), c(t)))
    if len(readers) == 2:
        first, second = readers
        return lambda t: write(t, compute(first(t), second(t)))
    return lambda t: write(t, compute(*[read(t) for read in readers]))


def _label(statement: Statement, name: str) -> int:
    if (target := statement.scope.look_up("labels", name)) is None:
        raise PtxError(f"there is no label {name} in this block or around it")
    return target


def _control(statement: Statement, guard: Reader | None) -> Decoded | None:
    opcode, scope, function = (
        statement.opcode.replace(".uni", ""),
        statement.scope,
        statement.function,
    )
    if opcode == "bra":
        target = _label(statement, statement.arguments.strip())
        landing = function.statements[target]
        returns = landing.opcode == "ret" and not landing.guard
        return Decoded("return" if returns else "branch", None, guard, target)
    if opcode == "brx.idx":
        index, table = statement.operands
        targets = [_label(statement, name) for name in scope.look_up("branch_targets", table)]
        return Decoded("switch", reader(scope, index, U32), guard, targets)
    if opcode == "ret" or (opcode == "exit" and function.is_kernel):
        return Decoded("return", None, guard)
    if opcode == "trap":
        return Decoded("trap", None, guard)
    if opcode == "call":
        parts = statement.operands
        results = elements(parts.pop(0)) if parts[0][0] == "(" else []
        return Decoded(
            "call", None, guard, (parts[0], elements(parts[1]) if parts[1:] else [], results)
        )
    if barrier := _BARRIER.fullmatch(opcode):
        if len(statement.operands) == 1 and barrier[1] == "sync":
            is_aligned = opcode.startswith("bar.") or bool(barrier[2])
            return Decoded("barrier", reader(scope, statement.operands[0], U32), guard, is_aligned)
        step, wait = named_barrier(statement, waits=barrier[1] == "sync")
        return Decoded("warp", step, guard, reader(scope, "-1", U32), wait)
    return None


def _decode(statement: Statement) -> Decoded:
    opcode, scope, guard = statement.opcode, statement.scope, None
    name = opcode.partition(".")[0]
    if statement.guard:
        guard = reader(scope, "!" * statement.negated + statement.guard, PRED)
    if name in _MEMORY:
        return Decoded(None, _MEMORY[name](statement), guard)
    if name in _CONTROL and (found := _control(statement, guard)):
        return found
    if name in AMONG_MEMBERS:
        form = Form(opcode)
        form.require("sync")
        step = AMONG_MEMBERS[name](statement, form)
        form.finish(types=int(name != "elect"))
        return Decoded("warp", step, guard, reader(scope, statement.operands[-1], U32))
    if opcode == "bar.warp.sync":
        members_of = reader(scope, statement.operands[0], U32)
        return Decoded("warp", warp_barrier(members_of), guard, members_of)
    if name in _WARP_WIDE:
        return Decoded("warp", _WARP_WIDE[name](statement), guard, reader(scope, "-1", U32))
    if name == "wgmma":
        return Decoded("warpgroup", warpgroup_instruction(statement), guard)
    if name == "mbarrier":
        action = mbarrier(statement)
        if isinstance(action, Wait):
            return Decoded("wait", None, guard, wait=action)
        return Decoded(None, action, guard)
    if name == "cp":
        make = bulk_copy if opcode.startswith("cp.async.bulk") else asynchronous_copy
        return Decoded(None, make(statement), guard)
    if name == "fence" and (fence := _PROXY_FENCE.fullmatch(opcode)):
        space = fence[1] or fence[2]
        return Decoded(None, lambda t: t.proxy and t.proxy.fence(t.active, space), guard)
    if _NO_EFFECT.fullmatch(opcode):
        return Decoded(None, lambda _: None, guard)
    is_vector = name == "mov" and "{" in statement.arguments
    return Decoded(None, (_pack if is_vector else _arithmetic)(statement), guard)


def decode(function: Function, pc: int) -> Decoded:
    statement = function.statements[pc]
    try:
        decoded = function.decoded[pc] = _decode(statement)
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise PtxError(f"cannot read the operands of {statement.opcode}") from None
    return decoded
