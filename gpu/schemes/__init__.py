"""The ways to lay a fusion out over blocks and threads, ranked by the cost model."""

from contextlib import suppress

from ...ir import Instruction
from ..analysis.tiling import FusionRegion, UnfitError, size_of
from ..options import Options
from .attention import attention_schemes
from .base import HEROES, Scheme, cooperative, is_serial
from .loop import loop_scheme
from .matmul import matmul_schemes
from .rows import row_schemes
from .transpose import transpose_schemes
from .warpgroups import warpgroup_schemes

_WASTEFUL = 1.5
"""A loop that moves this many times the sectors of another scheme is dropped, even where the
array is so small that the model cannot tell their times apart."""


def has_own_emitter(op: Instruction, options: Options) -> bool:
    """Sorts, scatters, scans and the like, which have one layout and are never merged."""
    shared = ("reduce", "dot", "convolution")
    return op.opcode in HEROES and op.opcode not in shared and not is_serial(op, options)


def _without_heroes(region: FusionRegion, options: Options) -> list[Scheme]:
    """Short reductions may be serial, but need not be."""
    found: list[Scheme] = []
    short = [] if options.reduction else region.having("reduce")
    with suppress(UnfitError):
        if short:
            rows = size_of(max(short, key=lambda op: op.operands[0].shape.size))
            found += row_schemes(region, [op for op in short if size_of(op) == rows], options)
    with suppress(UnfitError):
        if options.transpose != "loop" and (tiled := list(transpose_schemes(region, options))):
            if options.transpose:
                return [*tiled]
            found += tiled
    try:
        loop = loop_scheme(region, options)
    except UnfitError:
        if not found:
            raise
        return found

    def moved(scheme: Scheme) -> float:
        return scheme.work.sector_bytes

    is_wasteful = any(moved(loop) > _WASTEFUL * moved(scheme) for scheme in found)
    return found if is_wasteful else [loop, *found]


def _with_reductions(
    region: FusionRegion, heroes: list[Instruction], options: Options
) -> list[Scheme]:
    rows = size_of(heroes[0])
    alike = [op for op in region.having("reduce") if op in heroes or size_of(op) == rows]
    if alike != heroes:
        with suppress(UnfitError):
            return list(row_schemes(region, alike, options))
    return list(row_schemes(region, heroes, options))


def _with_product(region: FusionRegion, hero: Instruction, options: Options) -> list[Scheme]:
    plain = list(matmul_schemes(region, hero, options))
    newer = list(warpgroup_schemes(plain[0], options)) if plain else []
    return [*newer] if newer and options.matmul else [*plain, *newer]


def schemes_for(region: FusionRegion, options: Options) -> list[Scheme]:
    """Every scheme that the options allow, fastest first. Raises `UnfitError` if there is none."""
    if not all(map(size_of, region.outputs)):
        raise UnfitError("an empty array needs no kernel")
    heroes = cooperative(region, options)
    products = [op for op in heroes if op.opcode in ("dot", "convolution")]
    for op in heroes:
        if has_own_emitter(op, options):
            raise UnfitError(f"%{op.name} ({op.opcode}) has a kernel of its own")
    if not heroes:
        found = _without_heroes(region, options)
    elif not products:
        found = _with_reductions(region, heroes, options)
    elif len(heroes) == 1:
        found = _with_product(region, products[0], options)
    elif len(products) > 1:
        alike = [op for op in region.members if op in heroes or _is_over_keys(op, products[-1])]
        found = list(attention_schemes(region, alike, options))
    else:
        raise UnfitError(f"%{heroes[0].name} and %{heroes[-1].name} need different thread layouts")
    if not found:
        raise UnfitError("it would need too many registers or too much shared memory")
    return sorted(found, key=lambda scheme: scheme.work.seconds(options.machine))


def _is_over_keys(op: Instruction, dot: Instruction) -> bool:
    """With few keys a softmax's reductions are short, but they still need the scores."""
    return op.opcode == "reduce" and any(
        op.operands[0].shape.size == x.shape.size for x in dot.operands
    )


def best_schemes(region: FusionRegion, options: Options) -> list[Scheme]:
    """Rank the schemes for a fusion. If none has room, each thread works alone."""
    try:
        return schemes_for(region, options)
    except UnfitError:
        return [loop_scheme(region, options)]
