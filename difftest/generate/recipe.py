"""Builds a module and its inputs from choices."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir import InputError, Instruction, Module, Shape
from ...ir.attributes import Alias
from ...ir.scanner import suggestion
from .choices import Choices, SeededChoices, grouped
from .draft import GENERATORS, MOTIFS, Draft, Input, step_names
from .example import Example
from .features import Feature
from .guidance import Guidance
from .movement import with_some_layout
from .swarm import ARRAY_TYPES, Scope, draw_swarm

NOT_GENERATED = {
    "infeed": "its data would have to come from outside the module's arguments",
    "outfeed": "its data goes outside the module's result, which is all that is judged",
    "rng-get-and-update-state": "its value is unspecified, so no result would be wrong",
}

MOST_STEPS = 12
_STEP_COUNTS = (1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, MOST_STEPS)
"""Most modules have few steps, since each op may hide a wrong value and widens the bounds."""
_MOST_HUGE_STEPS = 2
_MOST_RESULTS = 6


class Generated(NamedTuple):
    module: Module
    inputs: Sequence[Input]
    devices: int
    motifs: Sequence[str]

    @property
    def device_args(self) -> list[tuple[Any, ...]]:
        def argument(given: Input, device: int) -> Any:
            value = given.values[device % len(given.values)]
            return (value,) if given.is_wrapped else value

        return [tuple(argument(given, n) for given in self.inputs) for n in range(self.devices)]

    def with_other_inputs(self, seed: int) -> "Generated":
        """Redraws the inputs, rich in special values. A run costs far less than a compile."""

        def other(given: Input) -> Input:
            if not given.redraw:
                return given
            # It depends on no other input, so it stays as it is while they shrink.
            own = zlib.crc32(given.values[0].reshape(-1)[:64].tobytes())
            choices = SeededChoices(f"{seed}/{own}")
            return given._replace(values=[given.redraw(choices) for _ in given.values])

        return self._replace(inputs=list(map(other, self.inputs)))

    def example(self) -> Example:
        args = self.device_args
        return Example(self.module, args[0] if self.devices == 1 else tuple(args))


def validate(scope: Scope) -> None:
    for what, count in (("devices", scope.devices), ("max_elements", scope.max_elements)):
        if count < 1:
            raise InputError(f"{what} must be at least 1, not {count}")
    if scope.sharded and scope.devices < 2:
        raise InputError("a sharded module needs at least 2 devices")
    if not 0 <= scope.rare <= 1:
        raise InputError(f"rare is a share of the modules, from 0 to 1, not {scope.rare}")
    steps = [*GENERATORS, *MOTIFS]
    for what, names, known in (("opcode", scope.ops, steps), ("type", scope.types, ARRAY_TYPES)):
        for name in set(names or ()) - set(known):
            raise InputError(f"cannot generate the {what} {name!r}{suggestion(name, known)}")


@grouped
def _header(d: Draft, parameters: Sequence[Shape], result: Shape) -> dict[str, Any]:
    header: dict[str, Any] = {}
    if d.swarm.devices > 1:
        header = {"replica_count": d.swarm.replicas, "num_partitions": d.swarm.partitions}
    if d.chance(0.15):
        header["entry_computation_layout"] = (
            tuple(with_some_layout(d, s) for s in parameters),
            with_some_layout(d, result),
        )
    free, aliases = d.shuffled(range(len(parameters))), []
    for path, leaf in (
        zip(result.paths(), result.leaves(), strict=True)
        if d.chance(0.3) and not result.is_dynamic
        else ()
    ):
        if (number := next((n for n in free if parameters[n] == leaf), None)) is not None:
            free.remove(number)
            aliases.append(Alias(path, number, (), "may-alias"))
    return header | ({"input_output_alias": tuple(aliases)} if aliases else {})


@grouped
def chosen_results(d: Draft) -> list[Instruction]:
    """Picks the results: all unused values, and at times a used one, an argument or a repeat."""
    used = {x for op in d.b.instructions for x in op.operands}
    also = d.subset(filter(used.__contains__, d.pool), 0.03 if d.swarm.is_chain else 0.2)
    results = [x for x in dict.fromkeys(d.pool) if x not in used or x in also]
    results = results[-_MOST_RESULTS:] + d.extra_results
    if results and d.chance(0.08):
        arguments = [op for op in d.b.instructions if op.opcode == "parameter"]
        results.insert(d.integer(0, len(results)), d.pick(results + arguments))
    return results or [d.fresh(Shape(d.element()))]


def finished(d: Draft, results: Sequence[Instruction], name: str) -> Generated:
    """Makes a module of the drafted entry, with some layouts and aliases."""
    entry = d.finish(d.b.one_or_tuple(results))
    header = _header(d, [p.shape for p in entry.parameters], entry.root.shape)
    motifs = [step for step in d.taken if step in MOTIFS]
    return Generated(Module.of(entry, name, **header), d.inputs, d.swarm.devices, motifs)


def draw_module(
    choices: Choices,
    scope: Scope,
    guidance: Guidance | None = None,
    aims: Sequence[Feature] = (),
    step_counts: Sequence[int] = _STEP_COUNTS,
    max_steps: int = MOST_STEPS,
) -> Generated:
    """The guidance, the aims and the counts only set the odds."""
    d = Draft(draw_swarm(choices, scope, guidance or Guidance(), MOTIFS, aims), choices)
    d.steps(step_counts, min(max_steps, _MOST_HUGE_STEPS) if d.room() > 1 << 20 else max_steps)
    if not d.taken:
        d.attempt(step_names(scope)[0])
    return finished(d, chosen_results(d), "generated")


def numbered_example(seed: int, number: int, scope: Scope) -> Example:
    """Returns the nth unsteered module of a seed, without drawing the earlier ones."""
    return draw_module(SeededChoices(f"{seed}/{number}"), scope).example()
