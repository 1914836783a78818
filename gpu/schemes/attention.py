"""Lays a chain of dots out over blocks, as in attention.

A block takes some queries, and sweeps over the keys a tile at a time, computing their scores afresh
in each sweep. The last sweep weights the values, so the scores are never stored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...ir import Instruction
from ..analysis.tiling import FusionRegion, UnfitError
from ..codegen.kernel import power_of_two_at_least
from ..options import Options
from ..targets import WARP
from .base import Scheme, ceil_div
from .chain import Chain, KeySweep, ScoreProduct, find_chain
from .cost import Work, instructions_for
from .factors import GROUP_ROWS, Engine
from .masked_tiles import LiveTiles, live_tiles

WARP_QUERIES = 16
STAGES = 2
PANEL_ALIGNMENT = 1024
_OTHER_REGISTERS = 72
_MOST_CODE = 6000
_ONLINE_INSTRUCTIONS = 5
_VOTE_BYTES = 32


def padded_head(product: ScoreProduct) -> int:
    return max(2 * product.keys.engine.chunk, power_of_two_at_least(product.keys.depth.high + 1))


def has_16_bit_fragments(engine: Engine) -> bool:
    """Then a product's sums are laid out as the next one's left factor, and `wgmma` takes any."""
    return engine.is_tensor and engine.itemsize == 2


@dataclass(frozen=True, eq=False)
class AttentionScheme(Scheme):
    chain: Chain
    block_queries: int
    block_keys: int
    value_head: int
    """The breadth of the last dot, padded to a power of two."""
    by_warpgroups: bool
    live: Mapping[KeySweep, LiveTiles]
    """The tiles that matter, for each sweep that can leave tiles out."""

    def uses_wgmma(self, engine: Engine) -> bool:
        return self.by_warpgroups and has_16_bit_fragments(engine)

    @property
    def name(self) -> str:
        return "online_attention" if any(s.online for s in self.chain.sweeps) else "attention"

    @property
    def features(self) -> list[str]:
        found = {
            "one_sweep": self.chain.one_sweep,
            "masked_tiles": self.live,
            "warpgroup_attention": self.by_warpgroups,
            "several_scores": self.chain.scores[1:],
        }
        return [name for name, is_there in found.items() if is_there]

    def __str__(self) -> str:
        shares = [self.live[s].share if s in self.live else 1 for s in self.chain.sweeps]
        return (
            f"{self.name.replace('_', ' ')}, {self.block_queries} queries by {self.block_keys} "
            f"keys, sweeps: {len(self.chain.sweeps)}"
            + f", over {sum(shares) / len(shares):.0%} of the tiles" * bool(self.live)
            + ", by warpgroups" * self.by_warpgroups
        )


def _shared_bytes(scheme: AttentionScheme) -> int:
    chain, queries, keys = scheme.chain, scheme.block_queries, scheme.block_keys
    second, unit = chain.values.engine, PANEL_ALIGNMENT if scheme.by_warpgroups else 1
    tiles = [
        rows * padded_head(product) * product.keys.engine.itemsize
        for product in chain.scores
        for rows in (queries, STAGES * keys)
    ]
    tiles.append(STAGES * scheme.value_head * keys * second.itemsize)
    weights = 0 if has_16_bit_fragments(second) else queries * keys * second.itemsize
    total = sum(ceil_div(size, unit) * unit for size in tiles) + weights + _VOTE_BYTES
    sums = queries * scheme.value_head * second.accumulator.dtype.itemsize
    return max(total, sums) + queries * sum(op.shape.type.dtype.itemsize for op in chain.rows)


def _code(scheme: AttentionScheme) -> int:
    """The instructions that a thread's code is unrolled to."""
    chain, region = scheme.chain, scheme.region
    inside = [v.op for sweep in chain.sweeps for v in sweep.visits if v.op in region.inside]
    staging = chain.values.code(region) * scheme.value_head + sum(
        product.keys.code(region) * padded_head(product)
        for sweep in chain.sweeps
        for product in sweep.scores
    )
    per_key = sum(map(instructions_for, inside)) / 2 + staging / scheme.work.threads
    return int(per_key * scheme.block_keys)


def _count(scheme: AttentionScheme, options: Options) -> None:
    chain, work, keys = scheme.chain, scheme.work, scheme.block_keys
    batches, height, length = (a.high + 1 for a in (chain.batch, chain.query, chain.key))
    tiles, order = ceil_div(length, keys), (chain.key, chain.query)

    def multiply(engine: Engine, share: float, depth: int, columns: int) -> None:
        products = share * work.blocks * scheme.block_queries * tiles * keys * depth
        if scheme.uses_wgmma(engine):
            engine.count_by_warpgroups(work, products, columns, options.machine)
        else:
            engine.count(work, products, WARP_QUERIES, columns)

    for product in chain.scores:
        product.queries.count(work, batches * height * (product.keys.depth.high + 1))
    trips = share = 0
    for sweep in chain.sweeps:
        share = scheme.live[sweep].share if sweep in scheme.live else 1
        scores, trips = share * batches * height * length, trips + share * tiles
        for product in sweep.scores:
            product.keys.count(work, share * work.blocks * length * (product.keys.depth.high + 1))
            multiply(product.keys.engine, share, padded_head(product), keys)
        work.compute(sweep.visits, scores, order, {chain.query: 2, chain.key: tiles * keys // 4})
        each = len(sweep.reductions) + _ONLINE_INSTRUCTIONS * len(sweep.online)
        work.instructions += scores * each
    # The values of a tile that is left out are still read, to see that they are finite.
    chain.values.count(work, work.blocks * length * (chain.values.outer.high + 1))
    multiply(chain.values.engine, share, scheme.value_head, scheme.value_head)
    work.compute(chain.row_visits, batches * height, order[1:])
    for op, position in (*chain.score_outputs.items(), *chain.row_outputs.items()):
        work.store(op, position, order if op in chain.score_outputs else order[1:])
    chain.epilogue.count(work)
    work.round_trips = max(work.round_trips, 1 + trips / 2)


def _scheme(
    region: FusionRegion, chain: Chain, queries: int, keys: int, options: Options
) -> AttentionScheme | None:
    second, engines = chain.values.engine, [product.keys.engine for product in chain.scores]
    keys = max(keys, 2 * second.chunk)
    value_head = max(16, power_of_two_at_least(chain.values.outer.high + 1))
    may_use_wgmma = options.machine.warpgroup_rate and options.matmul in (None, "warpgroup")
    suits_wgmma = any(map(has_16_bit_fragments, [*engines, second]))
    if may_use_wgmma and suits_wgmma and options.matmul:
        queries = max(queries, GROUP_ROWS)
    by_warpgroups = bool(may_use_wgmma and suits_wgmma and queries >= GROUP_ROWS)
    blocks = (chain.batch.high + 1) * ceil_div(chain.query.high + 1, queries)
    work, live = Work(region, blocks, queries // WARP_QUERIES * WARP), {}
    for sweep in chain.sweeps:
        tiles = sweep.mask and live_tiles(sweep.mask, chain.query, chain.key, queries, keys)
        live |= {sweep: tiles} if tiles and tiles.share < 1 else {}
    block = {chain.batch: 1, chain.query: queries}
    scheme = AttentionScheme(work, block, chain, queries, keys, value_head, by_warpgroups, live)
    scores = [engine.registers(WARP_QUERIES, keys) for engine in engines]
    sums = second.registers(WARP_QUERIES, value_head)
    work.registers = _OTHER_REGISTERS + sum(scores) + max(scores) + sums
    work.shared_bytes = _shared_bytes(scheme)
    if not work.resident_blocks(options.machine) or (_code(scheme) > _MOST_CODE and keys > 16):
        return None
    _count(scheme, options)
    return scheme


def attention_schemes(
    region: FusionRegion, heroes: list[Instruction], options: Options
) -> Iterator[AttentionScheme]:
    if options.attention == "unfused":
        raise UnfitError("the option attention=unfused keeps two dots apart")
    chain = find_chain(region, heroes, options)
    if forced := options.attention_tile:
        tiles = [(n, n) for n in (64, 32, 16) if n <= forced]
    else:
        most_queries, most_keys = (
            max(16, power_of_two_at_least(a.high + 1)) for a in (chain.query, chain.key)
        )
        usual = (128, 64), (64, 64), (64, 32), (32, 32), (16, 16)
        tiles = dict.fromkeys((min(m, most_queries), min(n, most_keys)) for m, n in usual)
    for queries, keys in tiles:
        if scheme := _scheme(region, chain, queries, keys, options):
            yield scheme
            if forced:
                return
