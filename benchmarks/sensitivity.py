"""Plants faults in the bundled models, and counts the verdicts that `check` gives them.

python benchmarks/sensitivity.py [BACKEND] [COUNT]
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from hlocheck import corpus, difftest, ir, ref
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.bounds.rewrites import products_in
from hlocheck.ir.rewrite import rewrite_module
from hlocheck.ir.types import F32, S32
from hlocheck.ir.values import flatten

KINDS = ("one element", "dropped tail", "swapped operands")
SLOPPY_SUM = "a sum that errs by 3 √n u"
_FEWEST_TERMS = 16
_NOT_WORK = ("parameter", "constant", "get-tuple-element", "call", "fusion")


def terms_of(op):
    is_sum = op.opcode == "reduce" and op.attr("to_apply").root.opcode == "add"
    return op.operands[0].shape.size // max(op.shape.size, 1) if is_sum else products_in(op)


def damaged(b, op, kind, place):
    if kind == SLOPPY_SUM:
        signs = np.random.default_rng(0).choice([-1, 1], op.shape.dims)
        factors = 1 + signs * 3 * math.sqrt(terms_of(op)) * 2.0**-24
        return b.op("multiply", b.adopt(op), b.constant(factors, F32))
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
    only_when_fused: bool = False
    """Then it is right in any module that also returns that instruction's value."""

    def __getattr__(self, name):
        if name not in ("name", "device", "profile"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def run(self, module, device_args):
        def is_victim(op):
            return op.location == self.victim.location and op.opcode == self.victim.opcode

        def plant(b, op):
            return damaged(b, op, self.kind, self.place) if is_victim(op) else None

        if self.only_when_fused and module.entry.root.name.endswith(".all"):
            ops = module.entry.root.operands
            if any(
                is_victim(x) for op in ops for x in (op, *(i for c in op.called for i in c.walk()))
            ):
                return self.inner.run(module, device_args)
        return self.inner.run(rewrite_module(module, plant), device_args)


def victims(computation, kind):
    for op in computation.instructions:
        if op.opcode in ("call", "fusion", "while", "conditional"):
            for callee in [op.attr("body")] if op.opcode == "while" else op.called:
                yield from victims(callee, kind)
        elif kind == SLOPPY_SUM:
            if op.shape.type is F32 and terms_of(op) >= _FEWEST_TERMS:
                yield op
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


def faults(count, seed=0, names=None, kinds=KINDS):
    source, found = random.Random(seed), 0
    paths = sorted(p for p in (BUNDLED / "models").glob("*.hlo") if not names or p.stem in names)
    while found < count:
        case, kind = corpus.load_case(source.choice(paths)), kinds[found % len(kinds)]
        if candidates := list(victims(case.module.entry, kind)):
            fault = source.choice(candidates), kind, source.random()
            try:
                with np.errstate(all="ignore"):
                    counts = kind == SLOPPY_SUM or is_beyond_rounding(
                        case, Planted(get_backend("ref"), *fault)
                    )
            except ir.HloError:  # Such as a loop that no longer ends.
                continue
            if counts:
                found += 1
                yield case, fault


def tally(title, inner, planted_faults, only_when_fused):
    counts, worst = Counter(), 0.0
    for case, (victim, kind, place) in planted_faults:
        planted = Planted(inner, victim, kind, place, only_when_fused)
        verdict = difftest.check(case.module, *case.device_args[0], backend=planted)
        counts[verdict.verdict] += 1
        counts["the culprit"] += verdict.culprit == victim.name
        counts["its partner"] += verdict.partner == victim.name
        if verdict:
            worst = max(worst, *(output.error for output in verdict.outputs))
        if verdict.verdict != "fail" and kind != SLOPPY_SUM:
            print(
                f"not failed: {kind} at {victim!r}, {victim.location}\n{verdict}", file=sys.stderr
            )
    passed = f"; the largest error that passed is {worst:.1e}" * bool(counts["pass"])
    print(f"{title}: {dict(counts)}{passed}", flush=True)


def main(backend="xla", count=100):
    inner, count = get_backend(backend), int(count)
    print(f"{count} faults of each kind, on {inner.device}")
    for title, kinds in (("gross faults", KINDS), (SLOPPY_SUM, [SLOPPY_SUM])):
        planted_faults = list(faults(count, kinds=kinds))
        tally(f"{title}, in every copy", inner, planted_faults, False)
        tally(f"{title}, only when fused", inner, planted_faults, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
