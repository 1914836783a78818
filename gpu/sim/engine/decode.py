"""Turns a statement into a step, or into an instruction to the scheduler."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..errors import PtxError
from ..ptx.forms import PRED, U32, Form
from ..ptx.program import (
    Function,
    Immediate,
    JumpTargets,
    NamedValue,
    Operand,
    OperandList,
    Statement,
    elements,
    per_function,
)
from . import access
from .arithmetic.approximations import variation
from .arithmetic.integers import with_carry
from .arithmetic.operations import comparison, operation
from .async_copies import asynchronous_copy
from .barriers import Wait, cluster_barrier, named_barrier
from .bulk_copies import asynchronous_store, bulk_copy, launch_control
from .events import MemoryFence, ProxyFence
from .lanes import AMONG_MEMBERS, active_mask, warp_barrier
from .mbarriers import mbarrier
from .operands import Reader, Step, reader, readers, writer, writers
from .state import Threads
from .tensor_cores import move_matrix, multiply_accumulate, transpose_matrix
from .tensor_maps import tensor_map_instruction
from .tensor_memory_products import tcgen05_instruction
from .warp_matrices import warp_matrix_instruction
from .warpgroups import warpgroup_instruction

_ALL_LANES = reader(Immediate(-1), U32)
_FENCE = re.compile(
    r"(?:membar|fence)(?:\.(sc|acq_rel|acquire|release))?(?:\.sync_restrict::shared::\w+)?"
    r"\.(cta|cluster|gl|gpu|sys)"
)
_NO_EFFECT = re.compile(
    # Kernels run one after another here.
    r"fence\.mbarrier_init\.release\.cluster|griddepcontrol\.(wait|launch_dependents)"
    r"|(prefetchu?|applypriority|cp\.async\.bulk\.prefetch)\..*|nanosleep\.u32"
    r"|tcgen05\.fence::(before|after)_thread_sync|fence\.proxy\.tensormap::generic\..*"
    r"|setmaxnreg\.(inc|dec)\.sync\.aligned\.u32"
)
_PROXY_FENCE = re.compile(
    r"fence\.proxy\.async(?:\.(global)"
    r"|(?:\.|::generic\.(?:release|acquire)\.sync_restrict::)"
    r"(shared)::(?:cta|cluster)(?:\.cluster)?)?"
)
_BARRIER = re.compile(
    r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive|red\.(?:popc|and|or))(\.aligned)?(?:\.u32|\.pred)?"
)
_CONTROL = frozenset("bra brx ret exit trap call bar barrier".split())
_PLAIN = {
    "ld": access.load,
    "ldu": access.load,
    "st": access.store,
    "atom": access.atomic,
    "red": access.atomic,
    "isspacep": access.space_test,
    "createpolicy": access.cache_policy,
    "mapa": access.address_in_cluster,
    "getctarank": access.address_in_cluster,
    "tensormap": tensor_map_instruction,
    "clusterlaunchcontrol": launch_control,
    "activemask": active_mask,
}
_WARP_WIDE = {
    "ldmatrix": move_matrix,
    "stmatrix": move_matrix,
    "movmatrix": transpose_matrix,
    "wmma": warp_matrix_instruction,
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
    (target, source), dtype = statement.operands, Form(statement.opcode).dtype
    unpacks = isinstance(target, OperandList)
    count = len(elements(target if unpacks else source))
    if statement.opcode not in ("mov.b16", "mov.b32", "mov.b64", "mov.b128"):
        raise Form(statement.opcode).unknown()
    part = np.dtype(f"u{dtype.itemsize // count}")
    if unpacks:
        read, writes = reader(source, dtype), writers(target)

        def unpack(t: Threads) -> None:
            parts = np.ascontiguousarray(read(t)).view(part).reshape(-1, count)
            for column, write in enumerate(writes):
                write(t, parts[:, column])

        return unpack
    write, reads = writer(target), readers(source, part)
    return lambda t: write(
        t, np.stack(np.broadcast_arrays(*(r(t) for r in reads)), 1).view(dtype)[:, 0]
    )


def _arithmetic(statement: Statement) -> Step:
    opcode, name, sets_carry = statement.opcode, statement.name, "cc" in statement.parts
    carries = sets_carry or name in ("addc", "subc", "madc")
    if name in ("setp", "set"):
        dtypes, compute = comparison(opcode, len(elements(statement.operands[0])))
    else:
        dtypes, compute = (
            with_carry(opcode) if carries else operation(opcode, len(statement.operands) - 1)
        )
    target, *sources = statement.operands
    writes = writers(target)
    reads = [reader(source, dtype) for source, dtype in zip(sources, dtypes, strict=True)]
    if len(writes) == 2 and name == "setp":

        def both(t: Threads) -> None:
            for write, flags in zip(writes, compute(*(r(t) for r in reads)), strict=True):
                write(t, flags)

        return both
    (write,) = writes
    if carries:

        def chained(t: Threads) -> None:
            result, carry = compute(
                *(read(t) for read in reads), t.registers.get("carry", np.zeros(1, bool))
            )
            write(t, result)
            if sets_carry:
                t.assign("carry", carry)

        return chained
    if vary := variation(opcode):

        def approximate(t: Threads) -> None:
            operands, seed = [read(t) for read in reads], t.launch.approximation_seed
            result = compute(*operands)
            write(t, result if seed is None else vary(seed, result, *operands))

        return approximate
    if len(reads) == 1:
        (only,) = reads
        return lambda t: write(t, compute(only(t)))
    if len(reads) == 3:
        a, b, c = reads
        return lambda t: write(t, compute(a(t), b(t), c(t)))
    if len(reads) == 2:
        first, second = reads
        return lambda t: write(t, compute(first(t), second(t)))
    return lambda t: write(t, compute(*[read(t) for read in reads]))


def _targets(label: Operand) -> tuple[int, ...]:
    if not isinstance(label, JumpTargets):
        raise PtxError(f"there is no label {label[0]} in this block or around it")
    return label.numbers


def _names(operand: Operand) -> list[str]:
    return [item.name for item in elements(operand) if isinstance(item, NamedValue)]


def _control(statement: Statement, guard: Reader | None, in_cluster: bool) -> Decoded | None:
    opcode, operands, function = (
        statement.opcode.replace(".uni", ""),
        statement.operands,
        statement.function,
    )
    if opcode == "bra":
        (target,) = _targets(*operands)
        landing = function.statements[target]
        returns = landing.opcode == "ret" and not landing.guard
        return Decoded("return" if returns else "branch", None, guard, target)
    if opcode == "brx.idx":
        return Decoded("switch", reader(operands[0], U32), guard, _targets(operands[1]))
    if opcode == "ret" or (opcode == "exit" and function.is_kernel):
        return Decoded("return", None, guard)
    if opcode == "trap":
        return Decoded("trap", None, guard)
    if opcode == "call":
        has_results = isinstance(operands[0], OperandList)
        results, (callee,), arguments, *_ = *[[]] * (not has_results), *map(_names, operands), []
        if callee == "__assertfail":
            return Decoded("trap", None, guard)
        return Decoded("call", None, guard, (callee, arguments, results))
    if barrier := _BARRIER.fullmatch(opcode):
        # In a cluster, one block's barrier orders only that block, as a named barrier does.
        if len(statement.operands) == 1 and barrier[1] == "sync" and not in_cluster:
            is_aligned = opcode.startswith("bar.") or bool(barrier[2])
            return Decoded("barrier", reader(statement.operands[0], U32), guard, is_aligned)
        step, wait = named_barrier(statement, barrier[1].removeprefix("red."))
        return Decoded("warp", step, guard, _ALL_LANES, wait)
    return None


def _decode(statement: Statement, in_cluster: bool) -> Decoded:
    opcode, name, guard = statement.opcode, statement.name, statement.guard
    guard = guard and reader(guard, PRED)
    if name == "st" and "async" in statement.parts:
        return Decoded(None, asynchronous_store(statement), guard)
    if name in _PLAIN:
        return Decoded(None, _PLAIN[name](statement), guard)
    if name in _CONTROL and (found := _control(statement, guard, in_cluster)):
        return found
    if name in AMONG_MEMBERS:
        form = Form(opcode)
        form.require("sync")
        step = AMONG_MEMBERS[name](statement, form)
        form.finish(types=int(name != "elect"))
        return Decoded("warp", step, guard, reader(statement.operands[-1], U32))
    if opcode == "bar.warp.sync":
        members_of = reader(statement.operands[0], U32)
        return Decoded("warp", warp_barrier(members_of), guard, members_of)
    if name in _WARP_WIDE:
        return Decoded("warp", _WARP_WIDE[name](statement), guard, _ALL_LANES)
    if name == "wgmma":
        return Decoded("warpgroup", warpgroup_instruction(statement), guard)
    if name == "tcgen05" and not _NO_EFFECT.fullmatch(opcode):
        control = "warp" if "aligned" in statement.parts else None
        return Decoded(control, tcgen05_instruction(statement), guard, _ALL_LANES)
    if name == "mbarrier" or opcode.startswith("barrier.cluster"):
        action = (mbarrier if name == "mbarrier" else cluster_barrier)(statement)
        if isinstance(action, Wait):
            return Decoded("wait", None, guard, wait=action)
        return Decoded(None, action, guard)
    if name == "cp" and "prefetch" not in statement.parts:
        make = bulk_copy if "bulk" in statement.parts else asynchronous_copy
        return Decoded(None, make(statement), guard)
    if name == "fence" and (fence := _PROXY_FENCE.fullmatch(opcode)):
        return Decoded(None, lambda t: t.emit(ProxyFence(fence[1] or fence[2])), guard)
    if name in ("fence", "membar") and (order := _FENCE.fullmatch(opcode)):
        event = MemoryFence(order[1] or "acq_rel", order[2].replace("gl", "gpu"))
        return Decoded(None, lambda t: t.emit(event), guard)
    if _NO_EFFECT.fullmatch(opcode):
        return Decoded(None, lambda _: None, guard)
    is_vector = name == "mov" and OperandList in map(type, statement.operands)
    return Decoded(None, (_pack if is_vector else _arithmetic)(statement), guard)


def decode(statement: Statement, in_cluster: bool) -> Decoded:
    try:
        return _decode(statement, in_cluster)
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        problem = f"the simulator does not implement {statement.opcode} with these operands"
        raise PtxError(problem) from None


@per_function
def decodings(_: Function) -> tuple[dict[int, Decoded], dict[int, Decoded]]:
    """The statements that have run, by their numbers, for launches without clusters and with."""
    return {}, {}
