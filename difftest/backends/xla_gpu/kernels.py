"""What each of XLA's kernels computes and where its PTX is, so that it can be judged and named."""

import json
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ....gpu.devices.base import Binary
from ....gpu.runtime.thunks import Buffer, HostCall, KernelLaunch, Thunk
from ....ir import ExecutionError, Instruction, Shape
from .libraries import alone
from .memory import byte_size, from_bytes

Observer = Callable[[Instruction, list[Any], Any], None]

_HEROES = {
    "scatter": "scatter",
    "sort": "sort",
    "reduce": "reduction",
    "transpose": "transpose",
    "concatenate": "concatenate",
}


def emitter(op: Instruction) -> str:
    """Triton's are named in the module. XLA picks its others by a fusion's kind and its hero."""
    if op.opcode != "fusion":
        return f"{op.opcode} emitter"
    found = re.search(r'"kind": ?"__(triton\w*)"', str(op.attr("backend_config")))
    if found:
        config = json.loads(str(op.attr("backend_config")))["fusion_backend_config"]
        plan = config.get("block_level_fusion_config", {})
        tiles = " and ".join("x".join(t.get("sizes", [])) for t in plan.get("output_tiles", []))
        return f"{found[1]} emitter, tile {tiles or 1}, {plan.get('num_warps')} warps"
    body = op.attr("calls")
    opcodes = {x.opcode for x in body.instructions} if op.attr("kind") != "kLoop" else set()
    hero = next((name for opcode, name in _HEROES.items() if opcode in opcodes), "loop")
    return f"{hero} emitter"


def describe_kernel(launch: KernelLaunch, binary: Binary, with_stores: bool) -> str:
    lines = binary.ptx.splitlines()
    first = next(n for n, line in enumerate(lines) if f".entry {launch.name}(" in line)
    last = next((n for n in range(first + 1, len(lines)) if ".entry " in lines[n]), len(lines))
    writes = re.compile(r"\b(st|atom|red)\.[\w.]*global|tensor\.\dd\.global")
    stores = [n + 1 for n in range(first, last) if writes.search(lines[n])] * with_stores
    text = f"kernel {launch.name} is from XLA's {emitter(launch.op)}; "
    text += f"it starts at line {first + 1} of {binary.source or 'its PTX'}"
    return text + (f", and first stores at line {stores[0]}" if stores else "")


def observed(
    launches: Sequence[KernelLaunch], buffers: list[Buffer], observe: Observer
) -> list[Thunk]:
    """Wrap one instruction's launches in calls that hand its operands and result to `observe`."""
    op = launches[0].op
    operands = Shape.tuple_of(x.shape for x in op.operands)
    inputs, outputs = operands.leaves(), op.shape.leaves()
    if len(buffers) == len(outputs) == len(inputs):  # A sort works in place.
        buffers = buffers * 2
    shapes = [*inputs, *outputs]
    is_plain = all(shape.is_array and not shape.is_dynamic for shape in shapes)
    if not is_plain or [*map(byte_size, shapes)] != [buffer.size for buffer in buffers]:
        return [*launches]
    if op.opcode != "fusion":
        op = replace(op, opcode="fusion", attributes={"calls": alone(op).entry})
    given: ContextVar[Any] = ContextVar("operands")  # Each device has a thread.

    def before(*data: Any) -> list[Any]:
        is_whole = not any(x.mask.any() for x in data)
        given.set(
            operands.nest(map(from_bytes, (x.data for x in data), inputs)) if is_whole else None
        )
        return []

    def after(*data: Any) -> list[Any]:
        if given.get() is not None:
            if any(x.mask.any() for x in data):
                error = ExecutionError(f"kernel {launches[-1].name} leaves a result unwritten")
                error.failure = "uninitialised"
                raise error
            result = op.shape.nest(map(from_bytes, (x.data for x in data), outputs))
            observe(op, [*given.get()], result)
        return []

    return [
        HostCall(op, buffers[: len(inputs)], [], before, is_partial=True),
        *launches,
        HostCall(op, buffers[len(inputs) :], [], after, is_partial=True),
    ]
