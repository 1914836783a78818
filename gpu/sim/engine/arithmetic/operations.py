"""Instructions that compute registers from registers.

`operation(opcode)` gives the types in which an instruction reads its operands, and a function of
arrays with one element per thread (or one for all).
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...ptx.forms import DTYPES, HELD_AS_BITS, PAIRS, PRED, SHARED, Form, Operation
from .conversions import conversion
from .floats import Array
from .integers import integer_operation
from .reals import float_operation, half_operation, mixed_operation, paired_operation, with_modes
from .small_floats import FORMATS, halves, paired

_HALVES = frozenset(["f16", "bf16", "f16x2", "bf16x2"])
_JOINS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _test(form: Form) -> Callable[[Array, Array], Array]:
    """Gives a column for each half of a pair."""
    relation, source = _COMPARISONS[form.one_of(_COMPARISONS)], form.types[-1]
    if source not in HELD_AS_BITS:
        return with_modes(form, [], relation).compute
    if source not in _HALVES:
        raise form.unknown()
    small = FORMATS[source.removesuffix("x2")]
    flushed = small.flush if form.take("ftz") else np.asarray
    parts = halves if source in PAIRS else np.asarray
    return lambda a, b: relation(*(small.decode(flushed(parts(x))) for x in (a, b)))


@cache
def comparison(opcode: str, results: int) -> Operation:
    """`setp` or `set`. With two results, the function gives a pair."""
    form = Form(opcode)
    joiner, reads, is_pair = form.take("and or xor"), [form.dtype] * 2, form.types[-1] in PAIRS
    test = _test(form)
    join: Any = _JOINS[joiner] if joiner else lambda flags: flags
    form.finish(types=1 + (form.name == "set"))
    reads += [PRED] * bool(joiner)
    if form.name == "setp" and results == 1 and not is_pair:
        return Operation(reads, (lambda a, b, c: join(test(a, b), c)) if joiner else test)
    target = form.types[0].removesuffix("x2")
    one = FORMATS[target].encode(np.ones(1)) if target in FORMATS else np.ones(1, DTYPES[target])
    true = one if target[0] in "fb" else np.full(1, 0xFFFF, "u2") if is_pair else ~(one - one)

    def compute(a: Array, b: Array, *c: Array) -> Any:
        flags = test(a, b)
        both = [join(x, *c) for x in (flags.T if is_pair else (flags, ~flags))]
        if form.name == "setp":
            return both if results == 2 else both[0]
        return paired(true * np.stack(both, 1)) if is_pair else true * both[0]

    return Operation(reads, compute)


@cache
def operation(opcode: str, sources: int = 2) -> Operation:
    form = Form(opcode)
    if form.name in ("mov", "cvta"):
        # Every space shares one range of addresses, so converting between them changes nothing.
        while form.name == "cvta" and form.take(f"to global local const param {SHARED}"):
            pass
        found = Operation([form.dtype], lambda a: a)
    elif form.name == "selp":
        found = Operation([form.dtype, form.dtype, PRED], lambda a, b, p: np.where(p, a, b))
    elif form.name == "cvt":
        found = conversion(form)
    elif form.name == "slct":
        chosen, is_first = DTYPES[form.types[0]], with_modes(form, [], lambda c: c >= 0).compute
        found = Operation([chosen, chosen, form.dtype], lambda a, b, c: np.where(is_first(c), a, b))
    elif form.types == ["f32x2"]:
        found = paired_operation(form)
    elif form.types in (["f32", "f16"], ["f32", "bf16"]):
        found = mixed_operation(form)
    elif form.dtype.kind == "f":
        found = float_operation(form, sources)
    elif form.types[0] in _HALVES:
        found = half_operation(form)
    elif "b128" in form.types or HELD_AS_BITS.intersection(form.types) - {"s16x2", "u16x2"}:
        raise form.unknown()
    else:
        found = integer_operation(form)
    form.finish(types=2 if form.name in ("cvt", "dp2a", "dp4a", "slct") else 1)
    return found
