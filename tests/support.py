"""Shorthand for writing modules in tests."""

import os
import re

import numpy as np
import pytest
from hypothesis import given, settings

from hlocheck import corpus, ir, ref
from hlocheck.corpus.runner import BUNDLED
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


def die_on_the_first(module, device_args):
    return os._exit(1) if module.name == "case0" else ref.run_replicated(module, device_args)
