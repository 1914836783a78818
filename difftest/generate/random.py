"""Steps for random number generators."""

import numpy as np

from ...ir import Shape
from ...ir.types import U64
from .draft import Draft, generates
from .swarm import INTEGER


@generates("rng-bit-generator")
def _rng_bit_generator(d: Draft, opcode: str) -> None:
    # Counters near the top of their range make the carry happen.
    words = [
        d.pick(
            [0, (1 << 64) - d.integer(1, 9), int(d.choices.generator().bit_generator.random_raw())]
        )
        for _ in range(d.pick([2, 3]))
    ]
    state = d.given([np.array(words, np.uint64)])
    bits = Shape(d.element(INTEGER, lambda t: t.bits >= 8), d.dims(most=300))
    algorithm = d.pick(["rng_three_fry", "rng_philox"])
    d.keep_some(
        d.b.op(
            opcode,
            state,
            shape=Shape.tuple_of([Shape(U64, state.shape.dims), bits]),
            algorithm=algorithm,
        )
    )


@generates("rng")
def _rng(d: Draft, opcode: str) -> None:
    """The values are not specified, so later steps use only whether they are in range."""
    if not d.may_communicate:  # Its state is an effect, which an uncertain branch must not have.
        return
    shape, start = (
        Shape(d.element(f"{INTEGER} float", lambda t: t.bits >= 16), d.dims(most=64)),
        d.integer(0, 5),
    )
    limits = [d.given([np.array(v, shape.type.dtype)]) for v in (start, start + d.integer(1, 50))]
    drawn = d.b.op(opcode, *limits, shape=shape, distribution="rng_uniform")
    tests = d.shuffled(zip(("GE", "LE"), limits, strict=True))
    for way, limit in tests[: 1 + d.chance(0.8)]:
        d.keep(d.b.compare(drawn, way, d.b.broadcast(limit, shape.dims)))
