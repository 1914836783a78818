"""Builds a module and its inputs from a few numbers."""

import random
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...ir import InputError, Module, Shape
from ...ir.attributes import Alias
from ...ir.builder import without_dead_code
from ...ir.ops import RULES
from ...ir.parser import suggestion
from ...ir.types import TYPES
from .draft import GENERATORS, Draft, Swarm
from .movement import with_some_layout

NOT_GENERATED = {
    "infeed": "its data would have to come from outside the module's arguments",
    "outfeed": "its data goes outside the module's result, which is all that is judged",
    "rng-get-and-update-state": "its value is unspecified, so no result would be wrong",
}

MOST_STEPS = 12
_COMMON_TYPES = "f32 f32 f32 s32 s32 bf16 f16 pred u32 s8 u8 s64 f64 c64".split()
_MOST_RESULTS = 6


class Example(NamedTuple):
    module: Module
    args: tuple[Any, ...]
    """The module's arguments; for several devices, a tuple of them for each."""


class Scope(NamedTuple):
    """What may be generated."""

    devices: int = 1
    ops: Collection[str] | None = None
    types: Collection[str] | None = None

    def validate(self) -> None:
        if self.devices < 1:
            raise InputError(f"devices must be at least 1, not {self.devices}")
        arrays = [name for name, element in TYPES.items() if element.is_array]
        for what, names, known in (("opcode", self.ops, GENERATORS), ("type", self.types, arrays)):
            for name in set(names or ()) - set(known):
                raise InputError(f"cannot generate the {what} {name!r}{suggestion(name, known)}")


def _swarm(source: random.Random, scope: Scope) -> Swarm:
    by_family: dict[str, list[str]] = {}
    for opcode in sorted(scope.ops or GENERATORS):
        by_family.setdefault(RULES[opcode].family, []).append(opcode)
    collectives = by_family.pop("collective", []) if not scope.ops or scope.devices > 1 else []
    weights = {
        "elementwise": 4,
        "movement": 3,
        "reduction": 2,
        "indexing": 2,
        "dynamic": 0.3,
        "external": 0.2,
        "random": 0.3,
    }
    names = list(by_family)
    chosen = (
        source.choices(names, [weights.get(name, 1) for name in names], k=source.randint(2, 6))
        if names
        else []
    )
    families = [
        source.sample(by_family[name], source.randint(1, len(by_family[name]))) for name in chosen
    ]
    if scope.devices > 1 and collectives:
        families += [[opcode for opcode in collectives if "-done" not in opcode] or collectives] * (
            1 + len(families) // 3
        )
    every = list(scope.types or [name for name, element in TYPES.items() if element.is_array])
    types = [
        source.choice(every if scope.types or source.random() < 0.35 else _COMMON_TYPES)
        for _ in range(source.randint(1, 4))
    ]
    partitions = source.choice([n for n in range(1, scope.devices + 1) if scope.devices % n == 0])
    return Swarm(
        families,
        [TYPES[name] for name in types],
        special_values=source.random() < 0.35,
        empty_arrays=source.random() < 0.08,
        large_arrays=source.random() < 0.03,
        constant_share=source.choice([0, 0.2, 0.6]),
        replicas=scope.devices // partitions,
        partitions=partitions,
    )


def _header(d: Draft, parameters: Sequence[Shape], result: Shape) -> dict[str, Any]:
    header: dict[str, Any] = {}
    if d.swarm.devices > 1:
        header = {"replica_count": d.swarm.replicas, "num_partitions": d.swarm.partitions}
    if d.chance(0.2):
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


def build(swarm_seed: int, step_seeds: Sequence[int], scope: Scope) -> Example:
    """Each step draws from its own seed, so the others change little when one is removed."""
    source = random.Random(swarm_seed)
    d = Draft(_swarm(source, scope), source)
    for seed in step_seeds:
        d.random = random.Random(seed)
        d.step()
    d.random = source
    used = {x for op in d.b.instructions for x in op.operands}
    results = [x for x in dict.fromkeys(d.pool) if x not in used or d.chance(0.15)][
        -_MOST_RESULTS:
    ] + d.extra_results
    root = d.b.one_or_tuple(results or [d.operand()])
    entry = without_dead_code(d.b.build(root))
    module = Module.of(
        entry, "generated", **_header(d, [p.shape for p in entry.parameters], root.shape)
    )
    per_device = [tuple(values[device] for values in d.inputs) for device in range(scope.devices)]
    return Example(module, per_device[0] if scope.devices == 1 else tuple(per_device))


def numbered_example(seed: int, number: int, scope: Scope) -> Example:
    """The nth module of a campaign. Unlike a Hypothesis draw, it needs no earlier one."""
    source = random.Random(f"{seed}/{number}")
    return build(
        source.getrandbits(64),
        [source.getrandbits(64) for _ in range(source.randint(1, MOST_STEPS))],
        scope,
    )
