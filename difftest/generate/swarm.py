"""Choices made once for a whole module. Leaving things out lets the rest meet more often."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import TYPES, ElementType
from .features import Feature
from .guidance import Guidance

ANY = "pred signed unsigned float complex"
REAL = "pred signed unsigned float"
NUMBER = "signed unsigned float"
INTEGER = "signed unsigned"

MOST_ELEMENTS = 4096
"""In most modules."""
SIMULATED_ELEMENTS = 1 << 17
"""The default limit, which keeps a check on the PTX simulator to seconds."""
NATIVE_ELEMENTS = 1 << 23

ARRAY_TYPES = [name for name, element in TYPES.items() if element.is_array]
_COMMON_TYPES = "f32 f32 f32 f32 s32 s32 s32 bf16 f16 f64 pred u32 s8 u8 s16 s64 u64 c64".split()
_BUDGETS = (16, 24, 24, 32, 32, 48, 48, 64, 160)
_OPERAND_HABITS = {"fresh": 4, "earlier": 2, "splat": 3, "produced": 3, "fitted": 1}


class Family(NamedTuple):
    """Ops that a compiler is likely to rewrite together."""

    weight: float
    kinds: str
    """The kinds of element that suit it."""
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
_COLLECTIVES = [opcode for opcode, rule in RULES.items() if rule.family == "collective"]
_MOTIF_WEIGHT = 8


class Scope(NamedTuple):
    """What may be generated."""

    devices: int = 1
    ops: Collection[str] | None = None
    types: Collection[str] | None = None
    max_elements: int = SIMULATED_ELEMENTS


@dataclass
class Swarm:
    scope: Scope
    guidance: Guidance
    families: Sequence[Sequence[str]]
    """Opcodes and motifs."""
    types: Sequence[ElementType]
    operand_habits: Mapping[str, float]
    """The weight of each way to come by a further operand."""
    is_chain: bool
    """Each step takes the last one's result, which is what peephole rewrites look for."""
    special_values: bool
    empty_arrays: bool
    tiny_arrays: bool
    growth: int
    """How many times larger than usual its arrays may be."""
    budget: int
    """Instructions. Compile time grows with them, and small modules find as much for less."""
    constant_share: float
    slip_share: float
    """Of the ops in a motif, those that are made slightly different."""
    replicas: int
    partitions: int
    channels: int = 0
    sizes: list[int] = field(default_factory=list)
    """Those drawn so far. Equal sizes let a mix-up of dimensions go unnoticed by shape checks."""

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions


def siblings(opcode: str, element: ElementType) -> list[str]:
    """The elementwise opcodes of its families that could stand in its place."""
    table = UNARY_KINDS if opcode in UNARY_KINDS else BINARY_KINDS
    retyping = {"is-finite", "complex", *(("abs", "real", "imag") if element.is_complex else ())}
    if opcode not in table or opcode in retyping:
        return [opcode]
    kin = {name for f in FAMILIES if opcode in f.members.split() for name in f.members.split()}
    return sorted(name for name in kin - retyping if element.kind in table.get(name, ""))


def _families(
    source: random.Random, scope: Scope, guidance: Guidance, motifs: Collection[str]
) -> tuple[list[list[str]], str]:
    """Some members of a few families, and the kinds of element that suit the first."""

    def wanted(names: Collection[str]) -> list[str]:
        if scope.ops:
            return [name for name in names if name in scope.ops]
        return [name for name in names if not guidance.avoids(("opcodes", name))]

    collectives = wanted(_COLLECTIVES)
    every = [*FAMILIES, Family(_MOTIF_WEIGHT, "float", " ".join(motifs))]
    offered = [family for family in every if wanted(family.members.split())]
    count = source.choice([1, 2, 2, 2, 3, 3, 4, 6])
    chosen = source.choices(offered, [f.weight for f in offered], k=count) if offered else []
    families = []
    for family in chosen:
        members = wanted(family.members.split())
        families.append(source.sample(members, source.randint(-(-len(members) // 3), len(members))))
    if collectives and (scope.devices > 1 or scope.ops):
        starts = [opcode for opcode in collectives if "-done" not in opcode]
        families += [starts or collectives] * (1 + len(families) // 2)
    return families or [["parameter"]], chosen[0].kinds if chosen else ANY


def _types(
    source: random.Random, scope: Scope, guidance: Guidance, kinds: str
) -> list[ElementType]:
    def draw(kinds: str) -> ElementType:
        names = sorted(scope.types or (ARRAY_TYPES if source.random() < 0.25 else _COMMON_TYPES))
        names = [name for name in names if not guidance.avoids(("types", name))] or names
        return TYPES[source.choice([name for name in names if TYPES[name].kind in kinds] or names)]

    return [draw(kinds), *(draw(ANY) for _ in range(source.choice([0, 0, 1, 1, 2, 3])))]


def _growth(source: random.Random, scope: Scope) -> int:
    if scope.max_elements <= SIMULATED_ELEMENTS:
        return 16 if source.random() < 0.03 else 1
    return source.choices([1, 16, 1024], [88, 11, 1])[0]


def draw_swarm(
    source: random.Random,
    scope: Scope,
    guidance: Guidance,
    motifs: Collection[str],
    aims: Sequence[Feature] = (),
) -> Swarm:
    families, kinds = _families(source, scope, guidance, motifs)
    favoured = [name for kind, name in aims if kind in ("opcodes", "motifs")]
    if favoured := [name for name in favoured if not scope.ops or name in scope.ops]:
        families += [favoured] * len(families)
    # A grid with both replicas and partitions is where the group modes differ.
    divisors = [n for n in range(1, scope.devices + 1) if scope.devices % n == 0]
    partitions = source.choice([*divisors, *divisors[1:-1]])
    habits = {name: n * source.choice([0, 1, 1, 3]) for name, n in _OPERAND_HABITS.items()}
    growth, types = _growth(source, scope), _types(source, scope, guidance, kinds)
    for name in (name for kind, name in aims if kind == "types"):
        if name in (scope.types or ARRAY_TYPES) and source.random() < 0.5:
            types = [TYPES[name]]
    return Swarm(
        scope,
        guidance,
        families,
        types,
        habits | {"fresh": habits["fresh"] or 1},
        is_chain=source.random() < 0.6,
        special_values=source.random() < 0.45,
        empty_arrays=source.random() < 0.05,
        tiny_arrays=growth == 1 and source.random() < 0.15,
        growth=growth,
        budget=source.choice(_BUDGETS),
        constant_share=source.choice([0, 0, 0.2, 0.2, 0.5, 0.9]),
        slip_share=source.choice([0, 0, 0.1, 0.25]),
        replicas=scope.devices // partitions,
        partitions=partitions,
    )
