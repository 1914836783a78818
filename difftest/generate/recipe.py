"""Builds a module and its inputs from a few numbers."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir import InputError, Instruction, Module, Shape
from ...ir.attributes import Alias
from ...ir.parser import suggestion
from .draft import GENERATORS, MOTIFS, Draft, Input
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
"""Mostly few: each further op may hide a wrong value, and widens the bounds."""
_MOST_HUGE_STEPS = 2
_MOST_RESULTS = 6


class Example(NamedTuple):
    module: Module
    args: tuple[Any, ...]
    """The module's arguments; for several devices, a tuple of them for each."""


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

    def with_other_inputs(self, source: random.Random) -> "Generated":
        """Rich in special values. Another run costs far less than another compile."""
        inputs = [
            given._replace(values=[given.redraw(source) for _ in given.values])
            if given.redraw
            else given
            for given in self.inputs
        ]
        return self._replace(inputs=inputs)

    def example(self) -> Example:
        args = self.device_args
        return Example(self.module, args[0] if self.devices == 1 else tuple(args))


def validate(scope: Scope) -> None:
    for what, count in (("devices", scope.devices), ("max_elements", scope.max_elements)):
        if count < 1:
            raise InputError(f"{what} must be at least 1, not {count}")
    steps = [*GENERATORS, *MOTIFS]
    for what, names, known in (("opcode", scope.ops, steps), ("type", scope.types, ARRAY_TYPES)):
        for name in set(names or ()) - set(known):
            raise InputError(f"cannot generate the {what} {name!r}{suggestion(name, known)}")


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


def _results(d: Draft) -> list[Instruction]:
    """What nothing uses, and now and then a value that is used, an argument, or one twice."""
    used = {x for op in d.b.instructions for x in op.operands}
    share = 0.03 if d.swarm.is_chain else 0.2
    results = [x for x in dict.fromkeys(d.pool) if x not in used or d.chance(share)]
    results = results[-_MOST_RESULTS:] + d.extra_results
    if results and d.chance(0.08):
        arguments = [op for op in d.b.instructions if op.opcode == "parameter"]
        results.insert(d.random.randint(0, len(results)), d.random.choice(results + arguments))
    return results or [d.fresh(Shape(d.element()))]


def finished(d: Draft, results: Sequence[Instruction], name: str) -> Generated:
    """The entry that has been drafted, with some layouts and aliases."""
    entry = d.finish(d.b.one_or_tuple(results))
    header = _header(d, [p.shape for p in entry.parameters], entry.root.shape)
    motifs = [step for step in d.taken if step in MOTIFS]
    return Generated(Module.of(entry, name, **header), d.inputs, d.swarm.devices, motifs)


def _generated(
    swarm_seed: int,
    step_seeds: Sequence[int],
    scope: Scope,
    guidance: Guidance,
    aims: Sequence[Feature] = (),
) -> Generated:
    """Each step draws from its own seed, so the others change little when one is removed."""
    source = random.Random(swarm_seed)
    d = Draft(draw_swarm(source, scope, guidance, MOTIFS, aims), source)
    for seed in step_seeds[: _MOST_HUGE_STEPS if d.room() > 1 << 20 else None]:
        d.random = random.Random(seed)
        d.step()
    d.random = source
    return finished(d, _results(d), "generated")


def build(swarm_seed: int, step_seeds: Sequence[int], scope: Scope) -> Example:
    return _generated(swarm_seed, step_seeds, scope, Guidance()).example()


def steered(
    source: random.Random,
    scope: Scope,
    guidance: Guidance,
    aims: Sequence[Feature] = (),
    step_counts: Sequence[int] = _STEP_COUNTS,
) -> Generated:
    """A module that leans to what is rare so far."""
    steps = [source.getrandbits(64) for _ in range(source.choice(step_counts))]
    return _generated(source.getrandbits(64), steps, scope, guidance, aims)


def numbered_example(seed: int, number: int, scope: Scope) -> Example:
    """The nth module of a seed. Unlike a Hypothesis draw, it needs no earlier one."""
    return steered(random.Random(f"{seed}/{number}"), scope, Guidance()).example()
