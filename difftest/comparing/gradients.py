# pyright: reportMissingImports=false, reportMissingModuleSource=false
"""Makes a function return its gradients too, for cotangents that come as a further argument."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ...ir import UnsupportedError
from ...ref.numerics import Array
from ..frontends.table import framework_of_function, owner_of
from ..frontends.trees import as_numpy, leaves_by_path, map_leaves, named_results
from .frameworks import is_float_array
from .widened import arranged_as


def drawn_cotangent(dims: Sequence[int], is_complex: bool, seed: Sequence[int]) -> Array:
    """Draw a cotangent whose values are exact in every float type of 16 bits or more."""
    draws = np.random.default_rng(seed).standard_normal((2, *dims))
    draws = (np.round(draws * 2**12) / 2**12).astype(ml_dtypes.bfloat16).astype(np.float32)
    return np.asarray(draws[0] + 1j * draws[1] if is_complex else draws[0])


def paired_weights(candidate: Any, plain: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters that two PyTorch modules both hold, under the plain one's names."""
    if {framework_of_function(candidate), framework_of_function(plain)} != {"torch"}:
        return {}, {}
    unused, theirs = (
        {name: x for name, x in owner_of(f).named_parameters() if x.requires_grad}
        for f in (candidate, plain)
    )
    pairs = {}
    for name, weight in theirs.items():
        # Equal weights, such as the ones of two fresh norms, are told apart by name, then by order.
        for other in sorted(unused, key=lambda x, name=name: x != name):
            if unused[other].shape == weight.shape:
                a, b = sorted((as_numpy(unused[other]), as_numpy(weight)), key=lambda x: x.itemsize)
                if arranged_as(a.ravel(), b.ravel()) is not None:
                    pairs[name] = unused.pop(other), weight
                    break
    own, others = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return own, others


def _outputs(result: Any, cotangents: Mapping[str, Any]) -> list[Any]:
    found = named_results(result)
    return [found[name] for name in cotangents]


def _in_jax(run: Any, inputs: list[Any], cotangents: Any, _: list[Any]) -> tuple[Any, list[Any]]:
    import jax
    import jax.numpy as jnp

    outputs, pullback = jax.vjp(lambda *xs: _outputs(run(xs), cotangents), *inputs)
    pairs = zip(cotangents.values(), outputs, strict=True)
    # For complex numbers, JAX's convention is the conjugate of PyTorch's and TensorFlow's.
    gradients = pullback([jnp.conj(x).astype(y.dtype) for x, y in pairs])
    # A custom rule has a forward pass of its own, so the result comes from a plain call.
    return run(inputs), list(map(jnp.conj, gradients))


def _in_torch(run: Any, inputs: list[Any], cotangents: Any, weights: Any) -> tuple[Any, list[Any]]:
    import torch

    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        result = run([x.clone() for x in leaves])
        pairs = zip(_outputs(result, cotangents), cotangents.values(), strict=True)
        pairs = [(y, x.to(y.device, y.dtype)) for y, x in pairs if y.requires_grad]
        if not pairs:
            return result, [torch.zeros_like(x) for x in leaves + weights]
        outputs, given = zip(*pairs, strict=True)
        return result, list(
            torch.autograd.grad(outputs, leaves + weights, given, materialize_grads=True)
        )


def _in_tensorflow(run: Any, inputs: list[Any], cotangents: Any, _: Any) -> tuple[Any, list[Any]]:
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = run(inputs)
    outputs = _outputs(result, cotangents)
    given = [tf.cast(x, y.dtype) for x, y in zip(cotangents.values(), outputs, strict=True)]
    found = tape.gradient(
        outputs, inputs, given, unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    return result, list(map(tf.convert_to_tensor, found))


def with_gradients(
    function: Any, framework: str, weights: Mapping[str, Any]
) -> Callable[..., dict[str, Any]]:
    """The new function takes `(args, kwargs, cotangents)`, with the last by the results' names."""
    differentiate = {"jax": _in_jax, "torch": _in_torch, "tensorflow": _in_tensorflow}.get(
        framework
    )
    if differentiate is None:
        raise UnsupportedError("grad=True needs functions of JAX, PyTorch or TensorFlow")

    def both(args: Any, kwargs: Any, cotangents: Mapping[str, Any]) -> dict[str, Any]:
        found = leaves_by_path(args, "args") | leaves_by_path(kwargs, "kwargs")
        inputs = {path: x for path, x in found.items() if is_float_array(x)}

        def run(values: Sequence[Any]) -> Any:
            given = dict(zip(inputs, values, strict=True))
            keywords = map_leaves(given.get, kwargs, "kwargs")
            return function(*map_leaves(given.get, args, "args"), **keywords)

        result, gradients = differentiate(run, [*inputs.values()], cotangents, [*weights.values()])
        named = zip([*inputs, *weights], gradients, strict=True)
        # JAX would sort the keys of a plain dictionary.
        return OrderedDict(named_results(result) | {f"gradient of {name}": x for name, x in named})

    return both
