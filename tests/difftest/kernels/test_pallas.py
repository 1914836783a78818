"""Pallas kernels on `xla-gpu`, and their interpreted forms."""

from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from hlocheck import difftest, ir, ref
from hlocheck.difftest.backends.xla_gpu import mosaic
from hlocheck.difftest.frontends.table import load_program

needs_plugin = pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs XLA's CUDA plugin")
X = np.random.default_rng(0).standard_normal((100, 32), np.float32)


def staged(x, operation=jnp.square, waits=True):
    """The last tile hangs over the array's end, which a tiled copy allows."""
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")

    def body(x_ref, out_ref, tile, barrier):
        rows = pl.ds(jax.lax.axis_index("rows") * 64, 64)
        plgpu.copy_gmem_to_smem(x_ref.at[rows, :16], tile, barrier)
        if waits:
            plgpu.barrier_wait(barrier)
        tile[...] = operation(tile[...])
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, out_ref.at[rows, :16])
        plgpu.copy_smem_to_gmem(tile, out_ref.at[rows, 16:])
        plgpu.wait_smem_to_gmem(0)

    scratch = plgpu.SMEM((64, 16), x.dtype), plgpu.Barrier()
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(body, out_type=out, scratch_types=scratch, grid=(2,), grid_names=("rows",))(
        x
    )


def two_kernels(x):
    """They have the same name."""
    return staged(staged(x) + 1, jnp.negative)


@needs_plugin
def test_a_model_with_mosaic_kernels_is_held_to_their_interpreted_forms(monkeypatch):
    assert difftest.check(two_kernels, X, backend="xla-gpu")
    assert difftest.compare(
        two_kernels, lambda x: -(jnp.tile(x[:, :16], 2) ** 2) - 1, X, backend="xla-gpu"
    )

    def miscompiled(op, dump, *buffers):
        return mosaic.mosaic_launch(
            op,
            dump
            | {
                "ptx": dump["ptx"].replace("mul.rn.f32", "add.rn.f32").replace("mul.f32", "add.f32")
            },
            *buffers,
        )

    monkeypatch.setattr("hlocheck.difftest.backends.xla_gpu.translation.mosaic_launch", miscompiled)
    assert difftest.check(staged, X, backend="xla-gpu").failure == "wrong result"


@needs_plugin
def test_a_missing_wait_names_both_lines():
    verdict = difftest.compare(partial(staged, waits=False), staged, X, backend="xla-gpu")
    assert verdict.failure == "race" and verdict.message.count(f" at {__file__}:") == 2


def test_a_stored_module_does_not_say_what_its_kernel_means():
    text = str(load_program(staged, [X], None, "cuda").module)
    with pytest.raises(ir.UnsupportedError, match="is a Pallas kernel"):
        ref.run(ir.parse(text.replace('interpreted_form="', 'interpreted_form="0')), X)


@needs_plugin
def test_a_discarded_read_of_a_kernel_for_triton_fails():
    pltriton = pytest.importorskip("jax.experimental.pallas.triton")

    def double(x, is_masked=True, size=128):
        def body(x_ref, out_ref):
            at = jnp.arange(size)
            values = pltriton.load(x_ref.at[at], mask=at < x.size if is_masked else None)
            pltriton.store(out_ref.at[at], 2 * values, mask=at < x.size)

        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, out, compiler_params=pltriton.CompilerParams())(x)

    check = partial(difftest.check, backend="xla-gpu")
    assert check(double, X[:, 0])
    assert check(partial(double, is_masked=False), X[:, 0]).failure == "bounds"
    assert "power of 2" in check(partial(double, size=100), X[:, 0]).message


def test_a_kernel_for_a_tpu_runs_as_its_interpreted_form_and_never_as_its_own_call():
    def body(x_ref, out_ref):
        out_ref[...] = jnp.log(x_ref[...])

    pltpu = pytest.importorskip("jax.experimental.pallas.tpu")
    out = jax.ShapeDtypeStruct(X.shape, X.dtype)
    logarithm = pl.pallas_call(body, out, compiler_params=pltpu.CompilerParams())
    verdict = difftest.compare(logarithm, jnp.log, abs(X), backend="ref")
    assert verdict and "interpreted form" in verdict.message
    assert not difftest.check(logarithm, abs(X), result=np.log1p(abs(X)), profile="tpu")
    assert f"{__file__}:{body.__code__.co_firstlineno + 1}" in str(difftest.numerics(logarithm, X))
    assert difftest.check(logarithm, abs(X)).verdict == "unsupported"
    with pytest.raises(ValueError, match="interpret"):
        logarithm(X)
