"""Interprets a Pallas kernel for Mosaic GPU with ordinary JAX ops, so that it can be traced.

The blocks run one after another, and each copy or product ends as soon as it starts. So this says
what a kernel computes if it is synchronised rightly, which the simulator checks. JAX's own
interpreter for these kernels calls back into Python, so the reference could not look into it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .mlir import imported

jax, jnp, lax, core, source_info_util = (
    imported(f"jax{name}", "interpreting a kernel")
    for name in ("", ".numpy", ".lax", "._src.core", "._src.source_info_util")
)

_WITHOUT_EFFECT = frozenset(
    """barrier_arrive barrier_wait barrier_arrive_and_wait wait_smem_to_gmem wait_gmem_to_smem
    commit_group commit_smem wgmma_wait async_prefetch set_max_registers print_layout
    griddepcontrol_wait griddepcontrol_launch_dependents""".split()
)
_ONLY_LAYOUT = ("UnswizzleRef", "UntilingTransform", "IdentityTransform")
_OUTSIDE = -(2**28)
"""An offset that keeps any sum of offsets negative."""


@dataclass(frozen=True)
class _Window:
    """Some elements of a flat buffer. Each lies at `start` plus one offset from every axis."""

    buffer: Any
    start: Any
    axes: tuple[Any, ...]

    @staticmethod
    def holding(value: Any) -> "_Window":
        if value.size >= -_OUTSIDE:
            raise NotImplementedError("an array is too large")
        steps = [math.prod(value.shape[n + 1 :]) for n in range(value.ndim)]
        axes = (jnp.arange(n) * step for n, step in zip(value.shape, steps, strict=True))
        return _Window(jax.new_ref(value.ravel()), 0, tuple(axes))

    def _indexed(self, indices: Sequence[Any]) -> "_Window":
        start, axes = self.start, []
        for axis, index in zip(self.axes, indices, strict=True):
            is_slice = hasattr(index, "stride")
            chosen = index.start + index.stride * jnp.arange(index.size) if is_slice else index
            if not is_slice and jnp.ndim(index):
                raise NotImplementedError("it indexes with an array")
            is_inside = (chosen >= 0) & (chosen < axis.size)
            offsets = jnp.where(is_inside, jnp.take(axis, chosen, mode="clip"), _OUTSIDE)
            if is_slice:
                axes.append(offsets)
            else:
                start += offsets
        return _Window(self.buffer, start, tuple(axes))

    def through(self, transforms: Sequence[Any]) -> "_Window":
        window = self
        for transform in transforms:
            if hasattr(transform, "indices"):
                window = window._indexed(transform.indices)
            elif hasattr(transform, "permutation"):
                window = replace(window, axes=tuple(window.axes[n] for n in transform.permutation))
            elif type(transform).__name__ not in _ONLY_LAYOUT:
                raise NotImplementedError(f"it uses a {type(transform).__name__}")
        return window

    def _places(self) -> Any:
        """As with a tiled copy, what lies outside reads as zero and is not written."""
        places = jnp.asarray(sum(jnp.ix_(*self.axes), self.start))
        return jnp.where(places < 0, self.buffer.size, places)

    def read(self) -> Any:
        return self.buffer[...].at[self._places()].get(mode="fill", fill_value=0)

    def write(self, value: Any, how: str = "set") -> None:
        whole = self.buffer[...]
        self.buffer[...] = getattr(whole.at[self._places()], how)(value, mode="drop")


def _unset(aval: Any, transforms: Sequence[Any] = ()) -> _Window | None:
    """Scratch memory, by its logical shape. A barrier needs none."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return None
    if type(aval).__name__ == "WGMMAAbstractAccumulatorRef":
        return _Window.holding(jnp.zeros(aval.shape, aval.dtype))
    aval = getattr(aval, "inner_aval", aval)
    for transform in (x for x in transforms if type(x).__name__ == "UntilingTransform"):
        aval = transform.transform_type(aval)
    nothing = jnp.nan if jnp.issubdtype(aval.dtype, jnp.floating) else 0
    return _Window.holding(jnp.full(aval.shape, nothing, aval.dtype))


def _windows(refs: Sequence[Any], trees: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """Each operand, seen through its share of the flattened transforms."""
    found, rest = [], iter(leaves)
    for ref, tree in zip(refs, trees, strict=True):
        transforms = tree.unflatten([next(rest) for _ in range(tree.num_leaves)]) if tree else ()
        found.append(ref.through(transforms or ()) if isinstance(ref, _Window) else ref)
    return found


def _copy(args: Sequence[Any], params: Mapping[str, Any]) -> None:
    has_barrier = "barrier_transforms_treedef" in params and params.get("has_barrier", True)
    trees = params["src_transforms_treedef"], params["dst_transforms_treedef"]
    source, target = _windows(args[:2], trees, args[2 + has_barrier :])
    how = {None: "set", "add": "add", "min": "min", "max": "max"}[params.get("reduction_op")]
    is_made = args[-1] if params.get("has_user_predicate") else True
    lax.cond(is_made, lambda: target.write(source.read(), how), lambda: None)


def _multiply(args: Sequence[Any], params: Mapping[str, Any]) -> None:
    trees = [params[f"{name}_transforms_tree"] for name in ("acc", "a", "b")]
    total, *factors = _windows(args[:3], trees, args[3:])
    a, b = (x.read() if isinstance(x, _Window) else x for x in factors)
    total.write(total.read() + jnp.dot(a, b, preferred_element_type=total.buffer.dtype))


def _scan(run: Callable[..., Any], args: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    if "num_consts" in params:
        fixed, carried = params["num_consts"], params["num_carry"]
    else:
        fixed, carried, _ = map(len, params["ft_in"].unpack())

    def step(carry: Any, xs: Any) -> Any:
        results = run(params["jaxpr"], *args[:fixed], *carry, *xs)
        return results[:carried], results[carried:]

    first, xs = list(args[fixed : fixed + carried]), list(args[fixed + carried :])
    last, ys = lax.scan(step, first, xs, params["length"], params["reverse"])
    return [*last, *ys]


class _Block:
    def __init__(self, sizes: Mapping[Any, int], number: Any) -> None:
        self._sizes = sizes
        self._places = dict(zip(sizes, jnp.unravel_index(number, (*sizes.values(),)), strict=True))

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(inputs, [*consts[: len(inputs) - len(args)], *args], strict=True))

        def value(x: Any) -> Any:
            return x.val if isinstance(x, core.Literal) else known[x]

        for eqn in jaxpr.eqns:
            with source_info_util.user_context(eqn.source_info.traceback):
                results = self._apply(eqn, [*map(value, eqn.invars)], eqn.params)
            if eqn.outvars:
                results = results if eqn.primitive.multiple_results else [results]
                known.update(zip(eqn.outvars, results, strict=True))
        return [*map(value, jaxpr.outvars)]

    def _apply(self, eqn: Any, args: list[Any], params: Mapping[str, Any]) -> Any:
        match name := eqn.primitive.name.removesuffix("_p"):
            case _ if name in _WITHOUT_EFFECT:
                return []
            case "axis_index":
                names, index = params["axis_name"], jnp.int32(0)
                for axis in names if isinstance(names, tuple) else [names]:
                    index = index * self._sizes[axis] + self._places[axis]
                return index
            case "program_id":
                return [*self._places.values()][params["axis"]]
            case "num_programs":
                return jnp.int32([*self._sizes.values()][params["axis"]])
            case "layout_cast" | "multiple_of":
                return args[0]
            case "get" | "load":
                return _windows(args[:1], [params["tree"]], args[1:])[0].read()
            case "swap" | "store" | "addupdate":
                (window,) = _windows(args[:1], [params["tree"]], args[2:])
                old = window.read()
                window.write(args[1], "add" if name == "addupdate" else "set")
                return old
            case "copy_gmem_to_smem" | "copy_smem_to_gmem":
                return _copy(args, params)
            case "wgmma_ref":
                return _multiply(args, params)
            case "wgmma_accumulator_deref":
                return args[0].read()
            case "wgmma_accumulator_store":
                return args[0].write(args[1])
            case "run_scoped":
                scratch = [*params["jaxpr"].constvars, *params["jaxpr"].invars][len(args) :]
                layouts = params.get("ref_transforms") or [()] * len(scratch)
                made = map(_unset, (x.aval for x in scratch), layouts)
                return self.run(params["jaxpr"], *args, *made)
            case "run_state":
                refs = [x if isinstance(x, _Window) else _Window.holding(x) for x in args]
                self.run(params["jaxpr"], *refs)
                return [x.read() for x in refs]
            case "cond":
                branches = [partial(self.run, x, *args[1:]) for x in params["branches"]]
                return lax.switch(args[0], branches)
            case "while":
                first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                return lax.while_loop(
                    lambda xs: self.run(params["cond_jaxpr"], *args[:first], *xs)[0],
                    lambda xs: self.run(params["body_jaxpr"], *args[first:end], *xs),
                    args[end:],
                )
            case "scan":
                return _scan(self.run, args, params)
            case "jit" | "closed_call" | "custom_jvp_call" | "custom_vjp_call":
                return self.run(params.get("jaxpr") or params["call_jaxpr"], *args)
        if eqn.effects or any(x is None or isinstance(x, _Window) for x in args):
            raise NotImplementedError(f"it uses {name}")
        return eqn.primitive.bind(*args, **params)


def run_kernel(
    mesh: Any, body: Any, args: Sequence[Any], results: Sequence[Any], aliases: Mapping[int, int]
) -> list[Any]:
    """`aliases` maps the number of an argument to that of the result which starts as it."""
    if (getattr(mesh, "num_threads", None) or 1) > 1 or math.prod(mesh.cluster) > 1:
        raise NotImplementedError("its warpgroups or blocks work side by side")
    inputs = [_Window.holding(x) for x in args]
    shared = {result: inputs[argument] for argument, result in aliases.items()}
    outputs: list[Any] = [shared.get(n) or _unset(x) for n, x in enumerate(results)]
    sizes = dict(mesh.shape)

    def run_block(number: Any, _: None) -> None:
        scratch = [_unset(x.aval) for x in body.invars[len(inputs) + len(outputs) :]]
        _Block(sizes, number).run(body, *inputs, *outputs, *scratch)

    lax.fori_loop(0, math.prod(sizes.values()), run_block, None)
    return [x.buffer[...].reshape(aval.shape) for x, aval in zip(outputs, results, strict=True)]
