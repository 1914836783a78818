"""A sharded module as a flow of arrays, with no calls and no tuples."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...ir import Builder, Computation, Instruction, Module, Shape, UnsupportedError
from ...ir.manual import (
    TO_GLOBAL,
    TO_OUTPUT,
    is_marker,
    marker_shardings,
    stated_shardings,
)
from ...ir.ops import RULES
from ...ir.rewrite import rewrite_module
from ..lower.expanders import EXPANDERS
from ..options import Options
from ..passes.cleanup import eliminate_dead_code
from ..passes.inline import inline
from .rules import MADE_IN_PLACE, PRODUCTS, LoopNest, identity_rule, rule_of
from .tilings import Tiling, tiling_of, whole


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    tiling: Tiling
    is_fixed: bool = False
    """Propagation leaves it alone."""
    is_manual: bool = False
    """It is within a manual region, so each device has its own, whole."""
    is_weight: bool = False
    """It is an argument, or comes from arguments with no product or reduction on the way."""

    def fix(self, tiling: Tiling) -> None:
        if not self.is_fixed:
            self.tiling, self.is_fixed = tiling, True


@dataclass(eq=False)
class FlowOp:
    """An instruction on its arrays. With no `op`, it only ties two arrays' tilings together."""

    op: Instruction | None
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    rule: LoopNest | None = None
    callees: Sequence["Flow"] = ()
    """A loop's condition and body, or the branches of a conditional."""


@dataclass
class Flow:
    computation: Computation
    parameters: Sequence[Tensor]
    tasks: list[FlowOp] = field(default_factory=list)
    results: Sequence[Tensor] = ()

    def walk(self) -> Iterator[FlowOp]:
        for task in self.tasks:
            for callee in task.callees:
                yield from callee.walk()
            yield task


def flattened(module: Module) -> Module:
    """Each sharding moves to a reshape that does nothing, which outlives inlining."""

    def annotate(b: Builder, op: Instruction) -> Instruction | None:
        shardings, leaves = stated_shardings(module, op), op.shape.leaves()
        if "sharding" in op.attributes and not is_marker(op):
            op = replace(op, attributes={k: v for k, v in op.attributes.items() if k != "sharding"})
        is_norm = op.opcode.startswith("batch-norm")
        value = (EXPANDERS[op.opcode](b, op, Options()) if is_norm else None) or b.adopt(op)
        if not any(shardings) or op.opcode.endswith(("-start", "-update")):
            return value
        marked = (
            b.op("reshape", x, shape=shape, sharding=sharding)
            if sharding and shape.is_array and not (shape.dynamic or shape.is_buffer)
            else x
            for x, shape, sharding in zip(b.leaves(value), leaves, shardings, strict=True)
        )
        return b.pack(op.shape, marked)

    return eliminate_dead_code(inline(rewrite_module(module, annotate)))


class _Tracer:
    def __init__(self, module: Module) -> None:
        self.module = module

    def flow(self, computation: Computation, parameters: Sequence[Tensor]) -> Flow:
        flow, given = Flow(computation, parameters), iter(parameters)
        values = {p: [next(given) for _ in p.shape.leaves()] for p in computation.parameters}
        makers: dict[Tensor, FlowOp] = {}

        def own(x: Tensor) -> Tensor:
            """Give each user its own broadcast, or unrelated arrays would be tiled alike."""
            if x not in makers:
                return x
            flow.tasks.append(replace(makers[x], results=[replace(x)]))
            return flow.tasks[-1].results[0]

        for op in (op for op in computation.instructions if op not in values):
            operands = [x for operand in op.operands for x in values[operand]]
            if op.opcode == "tuple":
                values[op] = operands
            elif op.opcode == "get-tuple-element":
                before = op.operands[0].shape.elements[: op.attr("index")]
                first = sum(len(shape.leaves()) for shape in before)
                values[op] = operands[first : first + len(op.shape.leaves())]
            else:
                task = self._task(flow, op, list(map(own, operands)))
                values[op] = list(task.results)
                if op.opcode in MADE_IN_PLACE and task.rule:
                    makers[task.results[0]] = task
                else:
                    flow.tasks.append(task)
                if op.shardings and task.rule and len(computation.users[op.operands[0]]) == 1:
                    task.operands[0].fix(task.results[0].tiling)
        flow.results = list(map(own, values[computation.root]))
        return flow

    def _task(self, flow: Flow, op: Instruction, operands: list[Tensor]) -> FlowOp:
        results = [tensor(op.name, shape) for shape in op.shape.leaves()]
        inside = [op, *(x for callee in op.called for x in callee.walk())]
        has_region = any(map(is_marker, inside))
        is_manual = any(x.is_manual for x in operands) or (
            not has_region and any(RULES[x.opcode].family == "collective" for x in inside)
        )
        if op.attr("custom_call_target") in TO_GLOBAL:
            return FlowOp(op, operands, self._crossing(op, results))
        if is_manual and has_region:
            raise UnsupportedError(f"%{op.name}: one manual region is in another", op.location)
        if is_marker(op):
            wanted = self._crossing(op, operands)
            flow.tasks += map(_copying, operands, wanted)
            operands = wanted
        if is_manual or is_marker(op):
            return FlowOp(
                op, operands, [replace(x, is_fixed=True, is_manual=True) for x in results]
            )
        if op.opcode in ("while", "conditional"):
            return self._control(flow, op, operands, results)
        rule = rule_of(op)
        is_weight = op.opcode not in (*PRODUCTS, "reduce") and all(
            x.is_weight or not x.shape.dims for x in operands
        )
        for x in results:
            x.is_weight = is_weight
            if op.shardings or not rule:
                x.fix(tiling_of(next(iter(op.shardings), None), x.shape))
        return FlowOp(op, operands, results, rule)

    def _crossing(self, op: Instruction, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, marker_shardings(self.module, op), strict=True)
        return [
            replace(x, tiling=tiling_of(sharding, x.shape), is_fixed=True) for x, sharding in pairs
        ]

    def _control(
        self, flow: Flow, op: Instruction, operands: list[Tensor], results: list[Tensor]
    ) -> FlowOp:
        if op.opcode == "while":
            for carried, first in zip(results, operands, strict=True):
                carried.is_weight = first.is_weight
            callees = [self.flow(op.attr(name), results) for name in ("condition", "body")]
            flow.tasks += [*ties(operands, results), *ties(callees[1].results, results)]
            return FlowOp(op, operands, results, callees=callees)
        callees, given = [], iter(operands[1:])
        for branch in op.branches:
            own = [next(given) for _ in branch.parameters[0].shape.leaves()]
            callees.append(self.flow(branch, own))
            flow.tasks += ties(callees[-1].results, results)
        return FlowOp(op, operands, results, callees=callees)


def tensor(name: str, shape: Shape) -> Tensor:
    return Tensor(name, shape, whole(shape.rank), is_fixed=bool(shape.dynamic))


def _copying(x: Tensor, y: Tensor) -> FlowOp:
    return FlowOp(Instruction(x.name, "reshape", x.shape), [x], [y], identity_rule(x.shape))


def ties(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[FlowOp]:
    pairs = zip(sources, targets, strict=True)
    return [FlowOp(None, [x], [y], identity_rule(x.shape)) for x, y in pairs if x is not y]


def entry_flow(module: Module) -> Flow:
    """An argument with no sharding is replicated."""
    parameters = [
        Tensor(p.name, shape, tiling_of(sharding, shape), True, False, True)
        for p in module.entry.parameters
        for shape, sharding in zip(p.shape.leaves(), stated_shardings(module, p), strict=True)
    ]
    flat = flattened(module)
    flow = _Tracer(flat).flow(flat.entry, parameters)
    # As in XLA, so is a result, unless the header lets propagation decide.
    allowed = re.findall("true|false", str(module.attributes.get(TO_OUTPUT, "false")).lower())
    results = list(flow.results)
    for n, (x, word) in enumerate(zip(flow.results, itertools.cycle(allowed))):
        if word == "false" and not x.is_fixed:
            results[n] = replace(x, is_fixed=True)
            flow.tasks.append(_copying(x, results[n]))
    flow.results = results
    return flow
