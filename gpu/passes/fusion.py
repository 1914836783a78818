"""Fusion. Afterwards every kernel is a `fusion` instruction."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Computation, Instruction, Module
from ...ir.builder import without_dead_code
from ..analysis.predicates import is_ordered
from ..analysis.tiling import FusionRegion
from ..fusion.graph import KernelGraph
from ..fusion.grouping import group
from ..fusion.horizontal import fuse_horizontally
from ..fusion.log import FusionLog
from ..fusion.merging import Merger, is_view
from ..options import Options
from ..schemes.base import HEROES

_Values = dict[Instruction, Instruction]


def _outline(b: Builder, regions: Sequence[FusionRegion], values: _Values) -> Instruction:
    """Several regions become a fusion of fusions."""
    region = regions[0]
    b.origin = region.outputs[-1]
    if len(regions) == 1 and is_view(region):
        return b.copy(b.origin, [values[region.inputs[0]]])
    inner = Builder(f"fused_{b.origin.name}")
    inputs = list(dict.fromkeys(x for region in regions for x in region.inputs))
    copies = {x: inner.parameter(x.shape) for x in inputs}
    if len(regions) > 1:
        results = [_outline(inner, [region], copies) for region in regions]
    else:
        for op in region.members:
            copies[op] = inner.copy(op, [copies[x] for x in op.operands])
        results = [copies[op] for op in region.outputs]
    kind = "kInput" if len(regions) > 1 or region.having(*HEROES) else "kLoop"
    calls = inner.build(inner.one_or_tuple(results))
    return b.op("fusion", *(values[x] for x in inputs), calls=calls, kind=kind)


def _take_apart(
    b: Builder, fusion: Instruction, regions: Sequence[FusionRegion], values: _Values
) -> None:
    def element(whole: Instruction, number: int, count: int) -> Instruction:
        return b.element(whole, number) if count > 1 else whole

    for number, region in enumerate(regions):
        part = element(fusion, number, len(regions))
        for n, op in enumerate(region.outputs):
            b.origin = op
            values[op] = element(part, n, len(region.outputs))


def _explain(graph: KernelGraph, merger: Merger, log: FusionLog) -> None:
    noted: set[tuple[Instruction, Instruction, bool]] = set()
    for node in graph.in_order():
        reasons = {}
        for op in node.region.members if node.regions else ():
            for x in op.operands:
                edge = x, op, x in node.region.inside
                if x.opcode in ("parameter", "constant") or edge in noted:
                    continue
                noted.add(edge)
                producer = None if edge[2] else graph.producers[x]
                if producer and producer not in reasons:
                    reasons[producer] = merger.why_apart(producer, node)
                log.note_edge(x, op, reasons.get(producer))


def _plan(computation: Computation, options: Options, log: FusionLog) -> KernelGraph:
    is_enabled = "fusion" not in options.disable
    regions = group(computation, is_enabled)
    graph = KernelGraph(computation, regions)
    if any(sum(op.opcode != "constant" for op in region.members) > 1 for region in regions):
        log.passes.add("fusion")
    if not log.explains and not (is_enabled and len(regions) > 1):
        return graph
    merger = Merger(graph, options, log)
    if is_enabled and "priority-fusion" not in options.disable:
        merger.run()
    if log.explains:
        _explain(graph, merger, log)
    if is_enabled and "horizontal-fusion" not in options.disable and fuse_horizontally(graph):
        log.passes.add("horizontal-fusion")
    return graph


def fuse(module: Module, options: Options, log: FusionLog) -> Module:
    """With `fusion` disabled, each instruction still becomes a fusion, of itself alone."""
    done: dict[Computation, Computation] = {}

    def fused(computation: Computation) -> Computation:
        if computation not in done:
            b, values = Builder(computation.name), {}
            for node in _plan(without_dead_code(computation, is_ordered), options, log).in_order():
                if node.regions:
                    _take_apart(b, _outline(b, node.regions, values), node.regions, values)
                    continue
                (op,) = node.outputs
                values[op] = b.copy(op, [values[x] for x in op.operands], **_fused_callees(op))
            done[computation] = without_dead_code(b.build(values[computation.root]), is_ordered)
        return done[computation]

    def _fused_callees(op: Instruction) -> dict[str, Any]:
        if op.opcode not in ("while", "conditional"):
            return {}
        return {
            key: tuple(map(fused, value)) if isinstance(value, tuple) else fused(value)
            for key, value in op.attributes.items()
            if key == "branch_computations" or isinstance(value, Computation)
        }

    return module.with_entry(fused(module.entry))
