"""Varies a user's own module: takes a part of it, at a size that can be checked, and edits that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ... import ref
from ...ir import Computation, HloError, InputError, Instruction, Module, Shape, verify
from ...ir.builder import has_effect
from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, ELEMENTWISE
from ...ir.values import flatten
from ..inputs.arguments import default_devices, make_inputs, with_filled_constants
from ..transform.extract import extract
from ..transform.resize import resized, sizes_in
from ..transform.surgery import is_in_flight, without_calls
from .choices import Choices, SeededChoices, grouped
from .draft import MOTIFS, Draft
from .elementwise import DIRECTIONS
from .guidance import Guidance
from .recipe import Generated, finished
from .relatives import partner
from .swarm import Scope, draw_swarm, siblings

_WINDOW_SIZES = (1, 4, 8, 16, 32, 64)
_EDIT_COUNTS = {0: 1, 1: 4, 2: 3, 3: 2}
_ATTEMPTS = 30
_MOST_TRIPS = 64
_SEEDS = 1 << 16
_DROPPED_ATTRIBUTES = ("unique_indices", "indices_are_sorted", "sharding", "backend_config")
"""An edit may break these promises, or they tie an op to its place in the whole module."""

Edit = Callable[[Draft, Instruction, list[Instruction]], Instruction | None]


class NoMutantError(InputError):
    pass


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
        self._last = max(
            (n for n, (place, _) in enumerate(self._places) if place is self.module.entry),
            default=0,
        )

    def _can_stand_alone(self, op: Instruction) -> bool:
        inside = [op, *(inner for callee in op.called for inner in callee.walk())]
        return not has_effect(op) and not any(
            i.shape.is_dynamic
            or (i.opcode == "custom-call" and i.attr("custom_call_target") != "TopK")
            or (self.devices == 1 and RULES[i.opcode].family == "collective")
            for i in inside
        )

    def window(self, choices: Choices) -> Module:
        """Extracts an instruction and its nearest producers. Their operands become parameters."""
        # A small module, such as a compiler's own test, is about all that it has.
        last = len(self._places) - 1
        is_whole = choices.chance(0.7 * (last < _WINDOW_SIZES[-1] // 2))
        computation, root = self._places[self._last if is_whole else choices.below(last + 1)]
        most = _WINDOW_SIZES[-1] if is_whole else choices.pick(_WINDOW_SIZES)
        inside = [root]
        for op in inside:
            for x in dict.fromkeys(op.operands):
                is_wanted = len(inside) < most or not x.operands or not x.shape.is_array
                is_new = x not in inside and x.opcode != "parameter"
                if is_wanted and is_new and self._can_stand_alone(x):
                    inside.append(x)
        # An element of a tuple that is not taken becomes a parameter of its own.
        kept = [x for x in inside if x.opcode != "get-tuple-element" or x.operands[0] in inside]
        part = extract(Module.of(computation), kept, root).module
        grid = {"replica_count": self.devices // self.partitions, "num_partitions": self.partitions}
        return Module.of(part.entry, "mutant", **grid)


def _is_result(op: Instruction) -> bool:
    """Says whether the op computes arrays, and is neither plumbing nor an unfinished async op."""
    is_plumbing = op.opcode in ("tuple", "get-tuple-element")
    return not (is_plumbing or is_in_flight(op)) and all(
        leaf.is_array for leaf in op.shape.leaves()
    )


def _programs(computation: Computation) -> list[Computation]:
    """Returns the computation with its loop bodies and branches, but not its reducers."""
    inner = [
        callee
        for op in computation.instructions
        for callee in ([op.attr("body")] if op.opcode == "while" else op.branches)
    ]
    return [computation, *(program for callee in inner for program in _programs(callee))]


def _largest_array(module: Module) -> int:
    return max(leaf.size for op in module.entry.walk() for leaf in op.shape.leaves())


def _elements(module: Module) -> int:
    return sum(leaf.size for op in module.entry.walk() for leaf in op.shape.leaves())


def _within(module: Module, limit: int, choices: Choices) -> Module:
    """Cuts the module's largest sizes down, and raises an error if they no longer fit."""
    while _largest_array(module) > limit:
        old, before = sizes_in(module)[0], _elements(module)
        module = resized(module, old, choices.pick([n for n in (1, 4, 8, 17, 33) if n < old][-3:]))
        if _elements(module) >= before:
            raise InputError(f"a size of {old:,} comes from an attribute, and cannot be cut down")
    return module


def _other_opcode(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode == "compare":
        return d.b.copy(op, operands, direction=d.pick(DIRECTIONS))
    others = set(siblings(op.opcode, op.shape.type)) - {op.opcode}
    return d.b.op(d.opcode(sorted(others)), *operands) if others else None


def _swapped(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode not in (*BINARY_KINDS, "compare", "select", "concatenate") or len(operands) < 2:
        return None
    return d.b.copy(op, [*operands[:-2], operands[-1], operands[-2]])


def _other_operand(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    if op.opcode not in (*ELEMENTWISE, "dot", "convolution", "pad", "concatenate", "broadcast"):
        return None
    n = d.below(len(operands))
    return d.b.copy(op, [*operands[:n], partner(d, operands[n]), *operands[n + 1 :]])


def _further_steps(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction:
    d.keep(d.b.copy(op, operands))
    d.steps((1, 2))
    return d.fitted(d.pool[-1], op.shape)


def _also_returned(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction:
    d.extra_results.append(d.b.copy(op, operands))
    return d.extra_results[-1]


_EDITS: Sequence[Edit] = (_other_opcode, _swapped, _other_operand, _further_steps, _also_returned)


@grouped
def _edit(d: Draft, op: Instruction, operands: list[Instruction]) -> Instruction | None:
    return next(filter(None, (edit(d, op, operands) for edit in d.shuffled(_EDITS))), None)


@grouped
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
    made_up = make_inputs(part, d.below(_SEEDS), d.swarm.devices)
    values = {
        p: _argument(d, p.shape, [args[n] for args in made_up])
        for n, p in enumerate(entry.parameters)
    }
    sites = [op for op in entry.instructions if op.operands and op.shape.is_array]
    with d.group():
        sites = [d.pick(sites) for _ in range(d.weighted(_EDIT_COUNTS) if sites else 0)]
    for original in entry.instructions:
        if original in values:
            continue
        attributes = {k: v for k, v in original.attributes.items() if k not in _DROPPED_ATTRIBUTES}
        attributes |= {"is_stable": True} if original.opcode == "sort" else {}
        op, operands = (
            replace(original, attributes=attributes),
            [values[x] for x in original.operands],
        )
        edited = _edit(d, op, operands) if original in sites else None
        values[original] = edited or d.b.copy(op, operands)
        if op.shape.is_array:
            d.keep(values[original])
    return finished(d, [values[entry.root], *d.extra_results], "mutant")


def _attempt(choices: Choices, original: Original, scope: Scope, guidance: Guidance) -> Generated:
    swarm = draw_swarm(choices, scope, guidance, MOTIFS)
    swarm.partitions = original.partitions
    swarm.budget += 2 * _WINDOW_SIZES[-1]
    d = Draft(swarm, choices, may_communicate=False)
    with d.group():
        part = _within(original.window(choices), d.room(1 << 14), choices)
    verify(part := with_filled_constants(part, d.below(_SEEDS)))
    edited = _edited(d, part)
    verify(edited.module)
    if _largest_array(edited.module) > scope.max_elements:
        raise InputError(f"it needs more than {scope.max_elements:,} elements")
    ref.run_replicated(edited.module, edited.device_args, max_loop_trips=_MOST_TRIPS)
    return edited


def draw_mutant(
    choices: Choices, original: Original, scope: Scope, guidance: Guidance | None = None
) -> Generated:
    """Draws a variation that the reference can run within a few trips of any loop."""
    scope, reason = scope._replace(devices=original.devices), None
    for _ in range(_ATTEMPTS):
        try:
            with choices.group():
                return _attempt(choices, original, scope, guidance or Guidance())
        except HloError as error:
            reason = error
    raise NoMutantError(f"found no part of module {original.module.name} that can be run: {reason}")


def require_mutants(originals: Iterable[Original], scope: Scope) -> None:
    """Raises an error unless one of these modules has a mutant."""
    error = None
    for original in originals:
        try:
            draw_mutant(SeededChoices(0), original, scope)
            return
        except NoMutantError as reason:
            error = error or reason
    if error:
        raise error
