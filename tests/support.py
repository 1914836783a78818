"""Shorthand for writing modules in tests."""

import os
import re
import time

import numpy as np
import pytest
from hypothesis import given, settings

from hlocheck import corpus, ir
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import GpuBackend, ReferenceBackend
from hlocheck.gpu.codegen import nvrtc


def hlo(text, header=""):
    """An entry's instructions, in which `{add f32}` stands for that reducer."""
    reducer = r"{ a = \2[] parameter(0)\nb = \2[] parameter(1)\nr = \2[] \1(a, b) }"
    body = re.sub(r"\{([a-z]+) ([a-z]+\d*)\}", reducer, text)
    return ir.parse(f"HloModule test{header and ', ' + header}\nENTRY main {{\n{body}\n}}")


def require_arch(arch):
    if arch and arch not in nvrtc.architectures():
        pytest.skip(f"NVRTC {nvrtc.version()} cannot compile for {arch}")


def bundled(name):
    return corpus.load_case(BUNDLED / f"{name}.hlo")


def normal(*dims, seed=0):
    return np.random.default_rng(seed).standard_normal(dims).astype(np.float32)


def judged(examples, check, most):
    """The share of some generated modules that pass. None may fail."""
    verdicts = []

    @settings(max_examples=most)
    @given(examples)
    def each(example):
        verdicts.append(verdict := check(example))
        assert verdict.verdict in ("pass", "inconclusive"), str(verdict)

    each()
    return sum(map(bool, verdicts)) / len(verdicts)


class Unreliable(ReferenceBackend):
    """Its process dies on a module named case0, and hangs on one named case2."""

    def run(self, module, device_args):
        if module.name == "case0":
            os._exit(1)
        time.sleep(1000 * (module.name == "case2"))
        return super().run(module, device_args)


class WrongWhenFused(GpuBackend):
    """Each kernel adds 1 to its result, unless fusion is disabled."""

    def run_observed(self, module, device_args, observe):
        is_wrong = len(module.entry.root.operands) == 1 and "fusion" not in self.options.get(
            "disable", ()
        )

        def tampered(op, operands, result):
            observe(op, operands, result + is_wrong)

        (result,) = super().run_observed(module, device_args, observe and tampered)
        return [result + 1 if is_wrong else result]

    def describe_kernel(self, op):
        return f"kernel, which has {len(op.attr('calls').instructions)} instructions"
