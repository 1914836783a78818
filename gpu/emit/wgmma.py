"""Writes `wgmma` instructions, each of which names all its sums."""

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.types import F32
from ..analysis.indexing import ZERO, Index
from ..codegen.code import Code
from ..schemes.factors import GROUP_ROWS, Factor

ALIGN_SHARED = "char* const dynamic_shared = aligned_shared;"


class Operand(NamedTuple):
    factor: Factor
    tile: str
    first: Index = ZERO
    """The warpgroup's first row in it."""


def start_products(
    code: Code,
    sums: str,
    columns: int,
    left: Operand | str,
    right: Operand,
    steps: int,
    starts_afresh: bool = False,
) -> None:
    """Add a product to the sums in the background. `left` may be an array of fragments."""
    engine, tiles = right.factor.engine, [x for x in (left, right) if isinstance(x, Operand)]
    is_float, count = engine.accumulator is F32, columns // 2
    types = f"{'f32' if is_float else 's32'}.{tiles[0].factor.engine.name}.{engine.name}"
    form = f"wgmma.mma_async.sync.aligned.m{GROUP_ROWS}n{columns}k{2 * engine.chunk}.{types}"
    settings = [1, 1] * is_float + [int(x.factor.is_transposed) for x in tiles] * (
        engine.itemsize == 2
    )
    outputs = [f'"+{"f" if is_float else "r"}"({sums}[0][{n // 4}][{n % 4}])' for n in range(count)]

    def numbered(first: int, operands: Sequence[str]) -> str:
        names = ", ".join(f"%{first + n}" for n in range(len(operands)))
        return names if len(operands) == 1 else f"{{{names}}}"

    code.line(f"pin({sums});" + (f" pin({left});" if isinstance(left, str) else ""))
    code.line("begin_products();")
    with code.loop(steps, unroll=steps) as step:
        a, b = (
            [f'"r"({x}[{step}].{part})' for part in "xyzw"]
            if isinstance(x, str)
            else [f'"l"({x.tile}.descriptor({x.first}, {step}))']
            for x in (left, right)
        )
        adds = f'"r"({step if starts_afresh else 1})'
        operands = numbered(0, outputs), numbered(count, a), numbered(count + len(a), b), "adds"
        code.line(
            f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + len(a) + 1}, 0; {form} '
            f'{", ".join(map(str, (*operands, *settings)))}; }}" '
            f': {", ".join(outputs)} : {", ".join([*a, *b, adds])} : "memory");'
        )
    code.line("commit_products();")


def finish_products(code: Code, *arrays: str) -> None:
    code.line("await_products<0>();" + "".join(f" pin({array});" for array in arrays))
