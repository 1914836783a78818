"""Writes corpus/cases/opcodes from opcode_cases.py: `python tools/make_corpus.py [FOLDER]`."""

import re
import sys
from dataclasses import replace
from pathlib import Path

from opcode_cases import CASES

from hlocheck import corpus, ir
from hlocheck.ir.rewrite import rewrite_computation
from hlocheck.ir.values import flatten

REDUCER = r"{ a = s32[] parameter(0)\nb = s32[] parameter(1)\nr = s32[] \1(a, b) }"


def build(name, text, expected, check, devices):
    module = ir.parse(re.sub(r"\{(add|multiply|maximum)\}", REDUCER, text), name)
    inputs = []

    def lift(b, op):
        if not op.name[0].isupper():
            return None
        inputs.append(op.attr("value"))
        return b.parameter(op.shape.with_dims(op.shape.dims[bool(devices) :]), op.name)

    entry = rewrite_computation(module.entry, lift)
    shape = entry.root.shape
    if shape.dynamic and not devices:
        shape = shape.with_dims([expected.count(",") + 1])
    shape = shape.with_dims((devices, *shape.dims)) if devices else shape
    results = flatten(ir.parse(f"r = {shape} constant({expected})", name).entry.root.attr("value"))
    rows = [
        [[x[d] for x in arrays] for d in range(devices)] or [arrays] for arrays in (inputs, results)
    ]
    header = {"replica_count": devices} if devices else {}
    return corpus.Case(ir.Module.of(replace(entry, name="main"), name, **header), *rows, check)


if __name__ == "__main__":
    folder = (
        Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "corpus/cases/opcodes"
    )
    for row in CASES:
        corpus.save_case(folder / f"{row[0]}.hlo", build(*row))
