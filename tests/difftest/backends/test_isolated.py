"""A backend in a process of its own can do what it could before, and claims no more."""

import numpy as np
import pytest
from support import hlo, normal

from hlocheck import difftest
from hlocheck.difftest.backends import base, get_backend

SQUARE = "x = f32[8] parameter(0)\ny = multiply(x, x)\nz = negate(y)"
ABILITIES = (
    base.HasPasses,
    base.HasDumps,
    base.HasKernels,
    base.HasCopies,
    base.HasNotes,
    base.HasScript,
    base.DescribesKernels,
)


@pytest.mark.parametrize("name", ["ref", "gpu", "xla", "xla-gpu", "command"])
def test_it_has_the_same_abilities(name):
    plain, isolated = get_backend(name), get_backend(name, isolated=True)
    assert [isinstance(isolated, x) for x in ABILITIES] == [isinstance(plain, x) for x in ABILITIES]


def test_the_kernel_and_the_pass_are_still_blamed():
    found = difftest.check(hlo(SQUARE), normal(8), backend="support:WrongWhenFused", isolated=True)
    assert found.failure == "wrong result" and "fusion" in found.passes
    assert "the first wrong kernel, which has 3 instructions" in str(found)


def test_the_kernels_of_a_real_compiler_cross_to_this_process():
    pytest.importorskip("jax_plugins.xla_cuda12")
    backend, seen, x = get_backend("xla-gpu", isolated=True), [], normal(8)
    backend.run_observed(hlo(SQUARE), [[x]], lambda *given: seen.append(given))
    ((op, operands, result),) = seen
    assert np.array_equal(operands, [x]) and np.array_equal(result, -x * x)
    assert op.opcode == "fusion" and op.name in backend.describe_kernel(op)
