"""Varies a user's own module: takes a part of it, at a size that can be checked, and edits that."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from ... import ref
from ...ir import Builder, Computation, HloError, InputError, Instruction, Module, Shape, verify
from ...ir.builder import has_effect
from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, ELEMENTWISE
from ...ir.values import flatten
from ..inputs.arguments import default_devices, make_inputs, with_filled_constants
from ..transform.resize import resized, sizes_in
from ..transform.surgery import without_calls
from .draft import MOTIFS, Draft
from .elementwise import DIRECTIONS
from .guidance import Guidance
from .recipe import Generated, finished
from .relatives import partner
from .swarm import Scope, draw_swarm, siblings

_WINDOW_SIZES = (4, 8, 16, 32, 64)
_ATTEMPTS = 60
_MOST_TRIPS = 64
_DROPPED_ATTRIBUTES = ("unique_indices", "indices_are_sorted", "sharding", "backend_config")
"""Promises that an edit may break, and what ties an op to its place in the whole module."""

Edit = Callable[[Draft, Instruction, list[Instruction]], Instruction | None]


class Original:
    """A module to vary."""

    def __init__(self, module: Module) -> None:
        self.devices = default_devices(module)
        self.module = without_calls(module)
        self.partitions = module.num_partitions if self.devices > 1 else 1
        self._places = [
            (computation, op)
            for computation in _programs(self.module.entry)
            for op in computation.instructions
            if op.operands and _is_result(op) and self._can_stand_alone(op)
        ]
        if not self._places:
            raise InputError(f"module {module.name} has no instruction that can be varied")

    def _can_stand_alone(self, op: Instruction) -> bool:
        inside = [op, *(inner for callee in op.called for inner in callee.walk())]
        return not has_effect(op) and not any(
            i.shape.is_dynamic
            or (i.opcode == "custom-call" and i.attr("custom_call_target") != "TopK")
            or (self.devices == 1 and RULES[i.opcode].family == "collective")
            for i in inside
        )

    def window(self, source: random.Random) -> Module:
        """An instruction and its nearest producers. What they take becomes parameters."""
        (computation, root), most = source.choice(self._places), source.choice(_WINDOW_SIZES)
        inside = [root]
        for op in inside:
            for x in dict.fromkeys(op.operands):
                is_wanted = len(inside) < most or not x.operands or not x.shape.is_array
                is_new = x not in inside and x.opcode != "parameter"
                if is_wanted and is_new and self._can_stand_alone(x):
                    inside.append(x)
        b, values = Builder("mutant"), {}
        for op in filter(set(inside).__contains__, computation.instructions):
            is_cut = op.opcode == "get-tuple-element" and op.operands[0] not in inside
            for x in () if is_cut else op.operands:
                values[x] = values.get(x) or b.parameter(x.shape)
            values[op] = (
                b.parameter(op.shape) if is_cut else b.copy(op, [values[x] for x in op.operands])
            )
        grid = {"replica_count": self.devices // self.partitions, "num_partitions": self.partitions}
        return b.module(values[root], **grid)


def _is_result(op: Instruction) -> bool:
    """Whether it computes arrays, and is not plumbing or an op in flight."""
    is_plumbing = op.opcode in ("tuple", "get-tuple-element")
    in_flight = op.opcode.endswith(("-start", "-update"))
    return not (is_plumbing or in_flight) and all(leaf.is_array for leaf in op.shape.leaves())


def _programs(computation: Computation) -> list[Computation]:
    """It, and the bodies and branches within it; not reducers and the like."""
    inner = [
        callee
        for op in computation.instructions
        for callee in ([op.attr("body")] if op.opcode == "while" else op.branches)
    ]
    return [computation, *(program for callee in inner for program in _programs(callee))]


def _largest_array(module: Module) -> int:
    return max(leaf.size for op in module.entry.walk() for leaf in op.shape.leaves())


def _within(module: Module, limit: int, source: random.Random) -> Module:
    """With its largest sizes cut down. Raises VerifyError if they then do not fit together."""
    while _largest_array(module) > limit:
        old = sizes_in(module)[0]
        module = resized(module, old, source.choice([n for n in (1, 4, 8, 17, 33) if n < old][-3:]))
    return module


def _other_opcode(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode == "compare":
        return d.b.copy(op, operands, direction=d.random.choice(DIRECTIONS))
    others = set(siblings(op.opcode, op.shape.type)) - {op.opcode}
    return d.b.op(d.random.choice(sorted(others)), *operands) if others else None


def _swapped(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode not in (*BINARY_KINDS, "compare", "select", "concatenate") or len(operands) < 2:
        return None
    return d.b.copy(op, [*operands[:-2], operands[-1], operands[-2]])


def _other_operand(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode not in (*ELEMENTWISE, "dot", "convolution", "pad", "concatenate", "broadcast"):
        return None
    n = d.random.randrange(len(operands))
    return d.b.copy(op, [*operands[:n], partner(d, operands[n]), *operands[n + 1 :]])


def _further_steps(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction:
    d.keep(d.b.copy(op, operands))
    for _ in range(d.random.randint(1, 2)):
        d.step()
    return d.fitted(d.pool[-1], op.shape)


def _also_returned(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction:
    d.extra_results.append(d.b.copy(op, operands))
    return d.extra_results[-1]


_EDITS: Sequence[Edit] = (_other_opcode, _swapped, _other_operand, _further_steps, _also_returned)


def _argument(d: Draft, shape: Shape, made_up: Sequence[object]) -> Instruction:
    """Whole numbers keep the values made up for them, which suit their use as indices."""
    leaves = zip(shape.leaves(), zip(*map(flatten, made_up), strict=True), strict=True)
    return d.b.pack(
        shape,
        [
            d.b.op("after-all")
            if not leaf.is_array
            else d.given(values)
            if leaf.type.is_integer or not leaf.dims
            else d.fresh(leaf.with_dims(leaf.dims))
            for leaf, values in leaves
        ],
    )


def _edited(d: Draft, part: Module) -> Generated:
    entry = part.entry
    made_up = make_inputs(part, d.random.getrandbits(32), d.swarm.devices)
    values = {
        p: _argument(d, p.shape, [args[n] for args in made_up])
        for n, p in enumerate(entry.parameters)
    }
    sites = [op for op in entry.instructions if op.operands and op.shape.is_array]
    sites = d.shuffled(sites)[: d.random.randint(1, 3)]
    for original in entry.instructions:
        if original in values:
            continue
        attributes = {k: v for k, v in original.attributes.items() if k not in _DROPPED_ATTRIBUTES}
        attributes |= {"is_stable": True} if original.opcode == "sort" else {}
        op, operands = (
            replace(original, attributes=attributes),
            [values[x] for x in original.operands],
        )
        attempts = (edit(d, op, operands) for edit in d.shuffled(_EDITS) if original in sites)
        values[original] = next(filter(None, attempts), None) or d.b.copy(op, operands)
        if op.shape.is_array:
            d.keep(values[original])
    return finished(d, [values[entry.root], *d.extra_results], "mutant")


def mutant(
    source: random.Random, original: Original, scope: Scope, guidance: Guidance
) -> Generated:
    """A variation that the reference can run, in a few trips of any loop."""
    scope, reason = scope._replace(devices=original.devices), None
    for _ in range(_ATTEMPTS):
        swarm = draw_swarm(source, scope, guidance, MOTIFS)
        swarm.replicas, swarm.partitions = scope.devices // original.partitions, original.partitions
        swarm.budget += 2 * _WINDOW_SIZES[-1]
        d = Draft(swarm, source, may_communicate=False)
        try:
            part = _within(original.window(source), d.room(1 << 14), source)
            verify(part := with_filled_constants(part, source.getrandbits(32)))
            edited = _edited(d, part)
            verify(edited.module)
            if _largest_array(edited.module) > scope.max_elements:
                raise InputError(f"it needs more than {scope.max_elements:,} elements")
            ref.run_replicated(edited.module, edited.device_args, max_loop_trips=_MOST_TRIPS)
        except HloError as error:
            reason = error
            continue
        return edited
    raise InputError(f"found no part of module {original.module.name} that can be run: {reason}")
