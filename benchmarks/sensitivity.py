"""Plants faults in the bundled models, and counts those that `check` catches and blames rightly.

python benchmarks/sensitivity.py [BACKEND] [COUNT]
"""

import random
import sys
from dataclasses import dataclass

import numpy as np

from hlocheck import corpus, difftest, ir, ref
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ir.types import S32
from hlocheck.ir.values import flatten

KINDS = ("one element", "dropped tail", "swapped operands")
_NOT_WORK = ("parameter", "constant", "get-tuple-element", "call", "fusion")


def damaged(b, op, kind, place):
    if kind == "swapped operands":
        return b.copy(op, [*op.operands[:-2], op.operands[-1], op.operands[-2]])
    right, size = b.adopt(op), op.shape.size
    index = b.reshape(b.iota(S32, [size], 0), op.shape.dims)
    if kind == "one element":
        is_hit = b.compare(index, "EQ", b.full(int(place * size), index.shape))
        return b.op("select", is_hit, b.op("multiply", right, b.full(1.1, op.shape)), right)
    is_hit = b.compare(index, "GE", b.full(size - 1 - int(place * min(size, 8)), index.shape))
    return b.op("select", is_hit, b.full(0, op.shape), right)


@dataclass
class Planted:
    """A backend that gets one instruction wrong, in whatever module it meets it."""

    inner: object
    victim: ir.Instruction
    kind: str
    place: float = 0.5

    def __getattr__(self, name):
        if name not in ("name", "device", "profile"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def run(self, module, device_args):
        def plant(b, op):
            is_victim = op.location == self.victim.location and op.opcode == self.victim.opcode
            return damaged(b, op, self.kind, self.place) if is_victim else None

        return self.inner.run(rewrite_module(module, plant), device_args)


def victims(computation, kind):
    for op in computation.instructions:
        if op.opcode in ("call", "fusion", "while", "conditional"):
            for callee in [op.attr("body")] if op.opcode == "while" else op.called:
                yield from victims(callee, kind)
        elif kind == "swapped operands":
            is_swappable = len(op.operands) > 1 and op.operands[-1].shape == op.operands[-2].shape
            if is_swappable and op.shape.is_array:
                yield op
        elif op.shape.type.is_float and op.shape.type.bits > 8 and op.opcode not in _NOT_WORK:
            yield op


def is_beyond_rounding(case, planted):
    """By a yardstick that owes nothing to the bounds: 8 times the reference's own worst rounding
    error in that array, as a run in f64 shows it, and at least 8 ULPs of the element.
    """
    args = case.device_args[0]
    with ir.limits(max_loop_trips=1000):
        faulty = flatten(planted.run(case.module, [args])[0])
    runs = flatten(ref.run(case.module, *args)), flatten(ref.run(case.module, *args, f64=True))
    for wrong, right, exact in zip(faulty, *runs, strict=True):
        element, noise = ir.element_type(right.dtype), 0
        wrong, right = wrong.astype(complex), right.astype(complex)
        if element.is_float or element.is_complex:
            error = np.nan_to_num(abs(right - exact), posinf=0).max(initial=0)
            noise = 8 * np.maximum(error, float(element.finfo.eps) * abs(right))
        if ((abs(wrong - right) > noise) | (np.isnan(wrong) != np.isnan(right))).any():
            return True
    return False


def faults(count, seed=0, names=None):
    source, found = random.Random(seed), 0
    paths = sorted(p for p in (BUNDLED / "models").glob("*.hlo") if not names or p.stem in names)
    while found < count:
        case, kind = corpus.load_case(source.choice(paths)), KINDS[found % len(KINDS)]
        if candidates := list(victims(case.module.entry, kind)):
            fault = source.choice(candidates), kind, source.random()
            try:
                with np.errstate(all="ignore"):
                    counts = is_beyond_rounding(case, Planted(get_backend("ref"), *fault))
            except ir.HloError:  # Such as a loop that no longer ends.
                continue
            if counts:
                found += 1
                yield case, fault


def main(backend="xla", count=100):
    inner, caught, blamed = get_backend(backend), 0, 0
    for case, (victim, kind, place) in faults(int(count)):
        planted = Planted(inner, victim, kind, place)
        verdict = difftest.check(case.module, *case.device_args[0], backend=planted)
        caught += verdict.verdict == "fail"
        blamed += verdict.culprit == victim.name
        if verdict.culprit != victim.name:
            print(f"missed: {kind} at {victim!r}, {victim.location}\n{verdict}", flush=True)
    print(f"on {inner.device}: of {count} faults, {caught} caught, {blamed} blamed rightly")


if __name__ == "__main__":
    main(*sys.argv[1:])
