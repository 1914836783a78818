"""Draws a module of global arrays, and then shardings for its arguments, values and results."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Computation, Instruction, Module
from ...ir.builder import without_dead_code
from ...ir.devices import is_sharded
from ...ir.manual import is_marker
from ...ir.rewrite import rewrite_module
from ...ir.sharding import Kind, Sharding
from ...ir.types import S32
from ..transform.shardings import (
    Spec,
    is_annotated,
    manual_ops,
    shardy_header,
    without_shardings,
)
from .choices import Choices
from .draft import MOTIFS, Draft, step_names
from .features import Feature
from .guidance import Guidance
from .meshes import MESH_NAMES, Meshes, constrained
from .recipe import MOST_STEPS, Generated, chosen_results
from .regions import manual_region
from .swarm import Scope, draw_swarm

SHARDED_ELEMENTS = 1 << 14
"""A campaign's default limit. It is small because tile sizes matter little to a partitioner."""
_STEP_COUNTS = (1, 1, 2, 2, 2, 3, 3, 4, 6)
_MOVING = """reshape transpose broadcast reverse iota, slice pad concatenate reverse, dynamic-slice
dynamic-update-slice, gather scatter, reduce, reduce-window select-and-scatter, dot, convolution,
sort topk, while conditional""".split(",")
"""Each device can do its part of an elementwise op alone, so these families come more often."""


class _GlobalDraft(Draft):
    devices = 1

    def _likely_sizes(self, most: int) -> Sequence[int]:
        """Programs mostly have sizes that their meshes divide."""
        count = self.devices
        multiples = [n for n in (2, 4, 6, count, count, 2 * count, 3 * count) if n <= most]
        is_round = multiples and self.choices.odds.random() < 0.55
        return multiples if is_round else super()._likely_sizes(most)


def _of_global_arrays(computation: Computation) -> set[Instruction]:
    """Returns the instructions of a computation and its loops, branches and calls."""
    found = set(computation.instructions)
    for op in computation.instructions:
        if op.opcode in ("while", "conditional", "call"):
            # XLA demands that the roots of branches agree in their shardings.
            found.update(*(_of_global_arrays(callee) - {callee.root} for callee in op.called))
    return found


class _Annotator:
    def __init__(self, module: Module, meshes: Meshes) -> None:
        self.meshes, self.choices, entry = meshes, meshes.choices, module.entry
        self.open = _of_global_arrays(entry) - manual_ops(module)
        self.arguments = set(entry.parameters)
        self.results = {entry.root, *(entry.root.operands if entry.root.opcode == "tuple" else ())}
        self.share = self.choices.odds.choice([0, 0.15, 0.3, 0.7])
        self.latest: dict[int, tuple[str, Spec]] = {}

    def _placement(self, dims: Sequence[int], is_even: bool) -> tuple[str, Spec]:
        """Draws a sharding, often that of the last array of this rank, so that data can stay
        put."""
        by_name = self.meshes.by_name
        if not is_even and (like := self.latest.get(len(dims))) and self.choices.chance(0.4):
            return like
        name = MESH_NAMES[len(by_name) > 1 and self.choices.chance(0.35)]
        self.latest[len(dims)] = name, self.meshes.spec(by_name[name].axes, dims, is_even)
        return self.latest[len(dims)]

    def _argument(self, b: Builder, op: Instruction) -> tuple[Instruction, float]:
        """Returns a parameter, perhaps sharded, and the chance that a constraint follows it."""
        if not self.choices.chance(0.9):
            return b.adopt(op), 0.5
        # Shardy takes only arguments that their shardings divide.
        is_even = self.meshes.is_shardy or self.choices.usually(0.5)
        mesh, spec = self._placement(op.shape.dims, is_even)
        given = self.meshes.attributes(mesh, spec, is_argument=True)
        return b.copy(op, (), **given), 0.1 if any(spec) else 0.7

    def _annotated(self, b: Builder, op: Instruction) -> Instruction | None:
        choices, meshes, x = self.choices, self.meshes, None
        share = 0.75 if b.origin in self.results else self.share
        if b.origin in self.arguments:
            x, share = self._argument(b, op)
        if not choices.chance(share):
            return x
        placement = self._placement(op.shape.dims, False)
        given: dict[str, Any] = meshes.attributes(*placement)
        if not meshes.is_shardy and choices.chance(0.02):
            device = choices.pick(meshes.first.device_ids)
            given["sharding"] = Sharding(Kind.MAXIMAL, devices=(device,))
        elif choices.chance(0.12):
            given = meshes.attributes(*placement, choices.subset(range(op.shape.rank)))
        may_carry_it = op.operands and op.opcode not in ("custom-call", "while") and not x
        if may_carry_it and given.keys() == {"sharding"} and choices.usually(0.5):
            return b.copy(op, op.operands, **given)
        return constrained(b, x or b.adopt(op), given)

    def __call__(self, b: Builder, op: Instruction) -> Instruction | None:
        if b.origin not in self.open:
            return None
        if not op.shape.is_array or op.shape.is_dynamic or not op.shape.dims:
            return None
        with self.choices.group():
            return self._annotated(b, op)


def _with_split_result(module: Module, meshes: Meshes) -> Module:
    """Where no draw has split anything, the largest result is cut along its longest dimension."""
    b = Builder(module.entry.name)
    root = b.inline(module.entry, [b.copy(p, ()) for p in module.entry.parameters])
    results = b.leaves(root)
    static = [x for x in results if x.shape.is_array and x.shape.dims and not x.shape.is_dynamic]
    if x := max(static, key=lambda x: x.shape.size, default=None):
        results.remove(x)
    x = x or b.iota(S32, [min(module.num_partitions, 2)], 0)
    longest, axes = x.shape.dims.index(max(x.shape.dims)), tuple(dict(meshes.first.axes))
    spec = tuple(axes if n == longest else () for n in range(x.shape.rank))
    split = constrained(b, x, meshes.attributes(MESH_NAMES[0], spec))
    return module.with_entry(without_dead_code(b.build(b.one_or_tuple([*results, split]))))


def draw_sharded(
    choices: Choices,
    scope: Scope,
    guidance: Guidance | None = None,
    aims: Sequence[Feature] = (),
    step_counts: Sequence[int] = _STEP_COUNTS,
    max_steps: int = MOST_STEPS,
) -> Generated:
    """Draws a sharded module for `scope.devices` devices, with one list of arguments."""
    meshes, odds = Meshes.draw(choices, scope.devices), choices.odds
    if not aims and odds.random() < 0.7:
        aims = [("opcodes", name) for name in odds.choice(_MOVING).split()]
    swarm = draw_swarm(choices, scope._replace(devices=1), guidance or Guidance(), MOTIFS, aims)
    swarm.constant_share /= 3
    d = _GlobalDraft(swarm, choices)
    d.devices = scope.devices
    d.steps(step_counts, max_steps)
    if not d.taken:
        d.attempt(step_names(swarm.scope)[0])
    if choices.chance(0.15 * d.allows("call")):
        manual_region(d, meshes)
        d.steps((0, 1, 2))
    results = chosen_results(d)
    header = shardy_header(meshes.by_name) if meshes.is_shardy else {}
    entry = d.finish(d.b.one_or_tuple(results))
    module = Module.of(entry, "generated", num_partitions=scope.devices, **header)
    # A step's own constraint is in GSPMD's spelling, which would turn Shardy off.
    markers = [] if meshes.is_shardy else filter(is_marker, entry.instructions)
    edges = {x for op in markers for x in (op, *op.operands)}
    module = without_shardings(module, set(filter(is_annotated, entry.walk())) - edges)
    module = rewrite_module(module, _Annotator(module, meshes))
    if not is_sharded(module):
        module = _with_split_result(module, meshes)
    return Generated(module, d.inputs, 1, [step for step in d.taken if step in MOTIFS])
