"""Choices made once for a whole module. Leaving things out lets the rest meet more often."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import TYPES, ElementType
from .choices import Choices
from .features import Feature
from .guidance import Guidance
from .usage import ALL_TYPES, COMMON_TYPES, RARE_OPS, RARE_SHARE

ANY = "pred signed unsigned float complex"
REAL = "pred signed unsigned float"
NUMBER = "signed unsigned float"
INTEGER = "signed unsigned"

MOST_ELEMENTS = 4096
"""Most modules have no larger array."""
SIMULATED_ELEMENTS = 1 << 17
"""The default limit, which keeps a check on the PTX simulator to seconds."""
NATIVE_ELEMENTS = 1 << 23

ARRAY_TYPES = list(ALL_TYPES)
_BUDGETS = (16, 24, 24, 32, 32, 48, 48, 64, 160)
_OPERAND_HABITS = {"fresh": 4, "earlier": 2, "splat": 3, "produced": 3, "fitted": 1}


class Family(NamedTuple):
    """Ops that a compiler is likely to rewrite together."""

    weight: float
    kinds: str
    """The kinds of element that suit the family."""
    members: str


FAMILIES = (
    Family(5, NUMBER, "add subtract multiply divide remainder negate abs"),
    Family(4, NUMBER, "maximum minimum clamp compare select abs sign negate"),
    Family(2, REAL, "compare select and or not xor convert iota add subtract"),
    Family(
        3,
        "float complex",
        """exponential log power sqrt rsqrt cbrt multiply divide abs exponential-minus-one
        log-plus-one logistic exp2 log2""",
    ),
    Family(
        2.5,
        INTEGER,
        """and or xor not shift-left shift-right-arithmetic shift-right-logical popcnt
        count-leading-zeros mulhi power""",
    ),
    Family(2, ANY, "convert bitcast-convert"),
    Family(0.4, "float", "fma multiply add negate"),
    Family(
        1.5,
        "float",
        """convert reduce-precision floor ceil round-nearest-afz round-nearest-even is-finite
        stochastic-convert""",
    ),
    Family(
        1, "float complex", "sine cosine tan tanh sinh cosh asin acos asinh acosh atanh atan2 erf"
    ),
    Family(0.7, "complex", "complex real imag abs sign multiply divide negate"),
    Family(4, ANY, "reshape transpose broadcast reverse iota"),
    Family(5, ANY, "slice pad concatenate reverse dynamic-slice dynamic-update-slice"),
    Family(3.5, ANY, "gather scatter dynamic-slice dynamic-update-slice"),
    Family(2.5, ANY, "reduce"),
    Family(2, REAL, "reduce reduce-window select-and-scatter"),
    Family(3, ANY, "dot convolution"),
    Family(1.5, REAL, "sort topk"),
    Family(4, ANY, "while conditional"),
    Family(0.8, ANY, "copy bitcast shuffle constant parameter"),
    Family(1, ANY, "call fusion map scan tuple get-tuple-element opt-barrier"),
    Family(
        0.3,
        ANY,
        "domain add-dependency after-all copy-start copy-done async-start async-update async-done",
    ),
    Family(0.8, "float complex", "cholesky triangular-solve fft"),
    Family(0.4, "float", "batch-norm-inference batch-norm-training batch-norm-grad"),
    Family(0.4, "float", "ragged-dot scaled-dot dot-general"),
    Family(0.4, REAL, "set-dimension-size get-dimension-size dynamic-reshape"),
    Family(0.4, NUMBER, "rng rng-bit-generator custom-call"),
)
COLLECTIVES = [opcode for opcode, rule in RULES.items() if rule.family == "collective"]
_MOTIF_WEIGHT = 8


class Scope(NamedTuple):
    """What may be generated."""

    devices: int = 1
    ops: Collection[str] | None = None
    types: Collection[str] | None = None
    max_elements: int = SIMULATED_ELEMENTS
    rare: float = RARE_SHARE
    """The share of the modules that may have types and ops which programs seldom use."""
    sharded: bool = False
    """Whether a module is of global arrays, which are spread over the devices."""


@dataclass
class Swarm:
    scope: Scope
    guidance: Guidance

    # These are draws.
    partitions: int
    growth: int
    """How many times larger than usual its arrays may be."""
    empty_arrays: bool

    # These only set the odds of draws.
    is_rare: bool
    families: Sequence[Sequence[str]]
    """Opcodes and motifs."""
    types: list[ElementType]
    type_weights: Mapping[str, float]
    """The weights for a type outside `types`, such as the target of a conversion."""
    operand_habits: Mapping[str, float]
    """The weight of each way to get a further operand."""
    is_chain: bool
    """Each step takes the last one's result, which is what peephole rewrites look for."""
    special_values: bool
    tiny_arrays: bool
    budget: int
    """The budget of instructions. Small modules find as many faults, and compile sooner."""
    constant_share: float
    slip_share: float
    """The share of a motif's ops that are made slightly different."""
    sizes: list[int] = field(default_factory=list)
    """The sizes drawn so far. Reusing them lets a mix-up of dimensions get past shape checks."""

    channels: int = 0

    @property
    def devices(self) -> int:
        return self.scope.devices

    @property
    def replicas(self) -> int:
        return self.devices // self.partitions


@cache
def siblings(opcode: str, element: ElementType) -> list[str]:
    """Returns the elementwise opcodes of the same families that could replace this one."""
    table = UNARY_KINDS if opcode in UNARY_KINDS else BINARY_KINDS
    retyping = {"is-finite", "complex", *(("abs", "real", "imag") if element.is_complex else ())}
    if opcode not in table or opcode in retyping:
        return [opcode]
    kin = {name for f in FAMILIES if opcode in f.members.split() for name in f.members.split()}
    return sorted(name for name in kin - retyping if element.kind in table.get(name, ""))


def _families(
    source: random.Random, scope: Scope, guidance: Guidance, motifs: Collection[str], is_rare: bool
) -> tuple[list[list[str]], str]:
    """Draws some members of a few families, and the kinds of element that suit the first."""

    def wanted(names: Collection[str]) -> list[str]:
        if scope.ops:
            return [name for name in names if name in scope.ops]
        names = [name for name in names if is_rare or name not in RARE_OPS]
        return [name for name in names if not guidance.avoids(("opcodes", name))]

    collectives = wanted(COLLECTIVES) if scope.devices > 1 or scope.ops else []
    every = [*FAMILIES, Family(_MOTIF_WEIGHT, "float", " ".join(motifs))]
    every = [family for family in every if is_rare or scope.ops or family.kinds != "complex"]
    offered = [family for family in every if wanted(family.members.split())]
    count = source.choice([1, 2, 2, 2, 3, 3, 4, 6])
    chosen = source.choices(offered, [f.weight for f in offered], k=count) if offered else []
    families = []
    for family in chosen:
        members = wanted(family.members.split())
        families.append(source.sample(members, source.randint(-(-len(members) // 3), len(members))))
    if is_rare and not scope.ops and source.random() < 0.6:
        families += [wanted(source.sample(sorted(RARE_OPS), 3)) or ["parameter"]] * len(families)
    if collectives:
        starts = [opcode for opcode in collectives if "-done" not in opcode]
        families += [starts or collectives] * (1 + len(families) // 2)
    return families or [["parameter"]], chosen[0].kinds if chosen else ANY


def _type_weights(scope: Scope, guidance: Guidance, is_rare: bool) -> dict[str, float]:
    if scope.types:
        weights = {name: 1.0 for name in ALL_TYPES if name in scope.types}
    elif is_rare:
        weights = {name: n / 4 if name in COMMON_TYPES else n for name, n in ALL_TYPES.items()}
    else:
        weights = dict(COMMON_TYPES)
    return {t: n for t, n in weights.items() if not guidance.avoids(("types", t))} or weights


def _types(source: random.Random, weights: Mapping[str, float], kinds: str) -> list[ElementType]:
    def draw(kinds: str) -> ElementType:
        names = [name for name in weights if TYPES[name].kind in kinds.split()] or list(weights)
        return TYPES[source.choices(names, [weights[name] for name in names])[0]]

    return [draw(kinds), *(draw(ANY) for _ in range(source.choice([0, 0, 1, 1, 2, 3])))]


def draw_swarm(
    choices: Choices,
    scope: Scope,
    guidance: Guidance,
    motifs: Collection[str],
    aims: Sequence[Feature] = (),
) -> Swarm:
    source = choices.odds
    is_rare = source.random() < scope.rare
    families, kinds = _families(source, scope, guidance, motifs, is_rare)
    favoured = [name for kind, name in aims if kind in ("opcodes", "motifs")]
    favoured = [name for name in favoured if is_rare or scope.ops or name not in RARE_OPS]
    if favoured := [name for name in favoured if not scope.ops or name in scope.ops]:
        families += [favoured] * len(families)
    habits = {name: n * source.choice([0, 1, 1, 3]) for name, n in _OPERAND_HABITS.items()}
    type_weights = _type_weights(scope, guidance, is_rare)
    types = _types(source, type_weights, kinds)
    for name in (name for kind, name in aims if kind == "types"):
        if name in type_weights and source.random() < 0.5:
            types = [TYPES[name]]
    # A grid with both replicas and partitions is where the group modes differ.
    divisors = [n for n in range(1, scope.devices + 1) if scope.devices % n == 0]
    is_native = scope.max_elements > SIMULATED_ELEMENTS
    with choices.group():
        partitions = choices.pick(sorted([*divisors, *divisors[1:-1]]))
        growth = choices.weighted({1: 88, 16: 11, 1024: 1} if is_native else {1: 97, 16: 3})
        empty_arrays = choices.chance(0.05)
    return Swarm(
        scope,
        guidance,
        partitions,
        growth,
        empty_arrays,
        is_rare,
        families,
        types,
        type_weights,
        habits | {"fresh": habits["fresh"] or 1},
        is_chain=source.random() < 0.6,
        special_values=source.random() < 0.45,
        tiny_arrays=growth == 1 and source.random() < 0.15,
        budget=source.choice(_BUDGETS),
        constant_share=source.choice([0, 0, 0.2, 0.2, 0.5, 0.9]),
        slip_share=source.choice([0, 0, 0.1, 0.25]),
    )
