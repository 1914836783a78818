# pyright: reportMissingImports=false
"""Records the ops of one eager call as a graph that JAX can replay.

Each op really runs, so Python's own control flow takes the path that it takes for the user. An op
that has no lowering is recorded through PyTorch's own decomposition of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ....ir import UnsupportedError
from ..trees import as_numpy, numpy_type
from .layouts import Strided, read_view, write_view
from .lowerings import LOWERINGS
from .places import OpPlace, PlaceFinder
from .state import UserState

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LARGEST_CONSTANT = 1024
_ESCAPES = frozenset("numpy tolist __array__ __dlpack__ data_ptr __cuda_array_interface__".split())


@dataclass(eq=False)
class RecordedValue:
    compute: Callable[..., Any] | None
    """Takes the values of `inputs`. A parameter has none."""
    inputs: list["RecordedValue"]
    place: OpPlace
    varies: bool
    """Whether it depends on a parameter."""


@dataclass
class _Region:
    """A dense part of a storage, and what it now holds."""

    layout: Strided
    dtype: Any
    value: RecordedValue
    views: dict[Strided, RecordedValue] = field(default_factory=dict)


@dataclass
class _Memory:
    is_users: bool
    """Whether it was there before the call."""
    regions: list[_Region] = field(default_factory=list)
    is_written: bool = False


def _layout(x: Any) -> Strided:
    strides = tuple(s if n > 1 else 0 for n, s in zip(x.shape, x.stride(), strict=True))
    return Strided(tuple(x.shape), strides, x.storage_offset())


def _tensors(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _name(op: Any) -> str:
    return op._schema.name.replace("::", ".")


def _is_composite(op: Any) -> bool:
    """Say whether eager PyTorch itself runs this op as other ops."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    )


def _refuse(message: str, *_: Any) -> Any:
    raise UnsupportedError(message)


class OpRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, state: UserState) -> None:
        super().__init__()
        self.state, self.places = state, PlaceFinder(state.watch_module)
        self.values: list[RecordedValue] = []
        self.parameters: dict[RecordedValue, Any] = {}
        """The tensor that each stands for: an argument, a weight, or whatever else was read."""
        self.reads: list[OpPlace] = []
        """Where Python read a value that depends on the parameters."""
        self.reads_floats, self.refusal = False, ""
        self._memories = WeakIdKeyDictionary()
        self._place, self._depth = OpPlace(""), 0

    def _value(self, compute: Any, *inputs: RecordedValue) -> RecordedValue:
        varies = compute is None or any(x.varies for x in inputs)
        self.values.append(RecordedValue(compute, list(inputs), self._place, varies))
        return self.values[-1]

    def refuse(self, reason: str) -> Any:
        """The reason is kept, since the user's code may catch the exception."""
        self.refusal = self.refusal or reason
        raise UnsupportedError(self.refusal)

    def _region(self, x: Any) -> _Region:
        if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_meta:
            self.refuse("only dense tensors that hold values can be exported")
        layout, memory = _layout(x), self._memories.setdefault(x.untyped_storage(), _Memory(True))
        if memory.is_users:
            self.state.watch_tensor(x)
        for region in memory.regions:
            if region.dtype == x.dtype and region.layout.contains(layout):
                return region
        if not memory.is_users or memory.is_written:
            self.refuse(f"{self._place.name} reads memory that was written through another view")
        if not layout.is_dense:
            layout = Strided((layout.end - layout.offset,), (1,), layout.offset)
        value = self._value(None)
        tensor = x.detach().as_strided(*layout)
        self.parameters[value] = tensor.conj() if x.is_conj() else tensor
        memory.regions.append(_Region(layout, x.dtype, value))
        return memory.regions[-1]

    def read(self, x: Any) -> RecordedValue:
        if not x.numel():
            return self._value(partial(jnp.zeros, tuple(x.shape), numpy_type(x.dtype)))
        region, layout = self._region(x), _layout(x)
        if layout != region.layout and layout not in region.views:
            view = partial(read_view, base=region.layout, view=layout)
            region.views[layout] = self._value(view, region.value)
        value = region.views.get(layout, region.value)
        value = self._value(jnp.conj, value) if x.is_conj() else value
        return self._value(jnp.negative, value) if x.is_neg() else value

    def read_quietly(self, x: Any) -> RecordedValue:
        """Act as `read` for callers outside an op, whose use of PyTorch is not recorded."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return self.read(x)

    def _bind(self, x: Any, value: RecordedValue) -> None:
        """Say what a new tensor holds."""
        layout, memory = _layout(x), self._memories.setdefault(x.untyped_storage(), _Memory(False))
        if not layout.is_dense:
            flat = Strided((size := layout.end - layout.offset,), (1,), layout.offset)
            dtype, view = numpy_type(x.dtype), layout
            value = self._value(lambda v: write_view(jnp.zeros(size, dtype), flat, view, v), value)
            layout = flat
        memory.regions.append(_Region(layout, x.dtype, value))

    def _write(self, x: Any, value: RecordedValue) -> None:
        if not x.numel():
            return
        region, layout, memory = self._region(x), _layout(x), self._memories[x.untyped_storage()]
        value = self._value(jnp.conj, value) if x.is_conj() else value
        if layout != region.layout:
            base = region.layout
            value = self._value(lambda a, v: write_view(a, base, layout, v), region.value, value)
        region.value, region.views, memory.is_written = value, {}, True
        memory.regions = [
            other
            for other in memory.regions
            if other is region or (other.dtype == x.dtype and not other.layout.overlaps(layout))
        ]

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            if op.name() != "cond":
                self.refuse(f"the op {op.name()} cannot be exported")
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        with torch._C.DisableTorchFunction():
            result = self._run(op, args, kwargs or {})
            for x in _tensors(result):
                # Memory that nothing accounts for would pass for a weight, and so go unchecked.
                if (
                    x.numel()
                    and x.layout == torch.strided
                    and x.untyped_storage() not in self._memories
                ):
                    self._bind(x, self._unknown(op))
            return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = _name(op)
        if not self._depth:
            self._place = self.places.here(name.removeprefix("aten."))
        if _is_composite(op):
            return self._recording(op._op_dk, _COMPOSITE, *args, **kwargs)
        given = _tensors((args, kwargs))
        for x in given:
            if x.numel():
                self._region(x) if name != "aten.lift_fresh" else self._constant(x)
        if torch.Tag.inplace_view in op.tags and name != "aten.resize_":
            return op(*args, **kwargs)
        if op._schema.is_mutable and "batch_norm" not in name:
            return self._mutate(op, args, kwargs)
        is_view = op.is_view or name in ("aten._unsafe_view", "aten.unsafe_split")
        if is_view:
            result = op(*args, **kwargs)
            if all(x.dtype == given[0].dtype for x in _tensors(result)):
                return result
        # A decomposition comes first, since it shows the writes that batch norm does not declare.
        values = None if is_view else self._decomposed(op, args, kwargs)
        result = op(*args, **kwargs)
        if not _tensors(result) and result is not None and any(self.read(x).varies for x in given):
            self.reads.append(self._place)
            self.reads_floats |= isinstance(result, float | complex)
        for x, value in self._paired(op, args, kwargs, result, values):
            self._bind(x, value)
        return result

    def _recording(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose ops are recorded as part of the current one."""
        self._depth += 1
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _constant(self, x: Any) -> None:
        """`torch.tensor` makes its result where no op is seen."""
        if x.numel() <= _LARGEST_CONSTANT and x.untyped_storage() not in self._memories:
            self._bind(x, self._value(partial(jnp.asarray, as_numpy(x).copy())))

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> list[Any] | None:
        if _name(op) in LOWERINGS or op not in decomposition_table:
            return None
        with torch.random.fork_rng(devices=()):
            try:
                result = self._recording(decomposition_table[op], *args, **kwargs)
            except (RuntimeError, NotImplementedError, AssertionError):
                return None  # The op itself raises the better error, or else is refused by name.
        return None if result is NotImplemented else tree_leaves(result)

    def _paired(
        self, op: Any, args: Any, kwargs: Any, result: Any, decomposed: list[Any] | None
    ) -> list[tuple[Any, RecordedValue]]:
        """Pair each tensor of an op's real result with its recorded value."""
        outputs = tree_leaves(result)
        wanted = [n for n, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.numel()]
        if not wanted:
            return []
        if decomposed is None:
            whole = self._lowered(op, args, kwargs, result)
            parts = {n: self._value(lambda v, n=n: v[n], whole) for n in wanted}
        else:
            parts = {n: self.read(decomposed[n]) for n in wanted}

        def typed(x: Any, value: RecordedValue) -> RecordedValue:
            dims, dtype = tuple(x.shape), numpy_type(x.dtype)
            return self._value(lambda v: jnp.asarray(v, dtype).reshape(dims), value)

        return [(outputs[n], typed(outputs[n], parts[n])) for n in wanted]

    def _lowered(self, op: Any, args: Any, kwargs: Any, result: Any) -> RecordedValue:
        name = _name(op)
        if name not in LOWERINGS:
            return self._unknown(op)
        if name in ("aten.index", "aten.index_put", "aten._unsafe_index"):
            args = args[0], self._recording(_without_masks, args[1]), *args[2:]
        inputs = [self.read(x) for x in _tensors((args, kwargs))]
        template = tree_map_only(torch.Tensor, lambda _: inputs[0], (args, kwargs))
        shapes = tree_map_only(
            torch.Tensor, lambda x: jax.ShapeDtypeStruct(x.shape, numpy_type(x.dtype)), result
        )

        def compute(*values: Any) -> list[Any]:
            given = iter(values)
            own, keywords = tree_map_only(RecordedValue, lambda _: next(given), template)
            return tree_leaves(LOWERINGS[name](shapes, *own, **keywords))

        value = self._value(compute, *inputs)
        value.varies &= not name.endswith("_like") and not name.startswith("aten.new_")
        return value

    def _unknown(self, op: Any) -> RecordedValue:
        """Record an op that has no lowering.

        It is refused only if the result turns out to need it.
        """
        name, (path, file, line) = _name(op), self._place
        problem = "cannot be exported"
        if torch.Tag.nondeterministic_seeded in op.tags or name in (
            "prims.normal",
            "prims.uniform",
        ):
            problem = "draws random numbers; call `model.eval()`, or pass the numbers as arguments"
        where = f"at {file}:{line} ({path})" if file else f"in {path}"
        value = self._value(partial(_refuse, f"the op {name}, {where}, {problem}"))
        value.varies = True
        return value

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An in-place op is its functional twin and then a write."""
        formal = op._schema.arguments
        given = dict(zip((x.name for x in formal), args, strict=False)) | kwargs
        written = [x for x in formal if x.alias_info and x.alias_info.is_write]
        targets = _tensors([given.get(x.name) for x in written])
        for x in targets:
            if x.numel() and self._memories[x.untyped_storage()].is_users:
                self.state.watch_contents(x)
        keywords = {k: x for k, x in kwargs.items() if k not in {x.name for x in written}}
        twin = _functional_twin(op)
        results = _tensors(self._recording(twin, *args, **keywords)) if twin else []
        values = [self.read(x) for x in results]
        if len(values) != len(targets):
            values = [self._unknown(op)] * len(targets)
        before = [x.numel() for x in targets]
        result = op(*args, **kwargs)
        for x, value, size in zip(targets, values, before, strict=True):
            typed = self._value(partial(jnp.asarray, dtype=numpy_type(x.dtype)), value)
            if size == x.numel():
                self._write(x, typed)
            else:
                self._memories.pop(x.untyped_storage(), None)
                self._bind(x, typed)
        return result


def _without_masks(indices: Any) -> list[Any]:
    is_mask = [x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices]
    pairs = zip(indices, is_mask, strict=True)
    return [part for x, mask in pairs for part in (x.nonzero().unbind(1) if mask else [x])]


def _functional_twin(op: Any) -> Any:
    namespace, _, name = _name(op).partition(".")
    if torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if name == "_index_put_impl_":
        return lambda *args: torch.ops.aten.index_put(*args[:4])
    if name == "copy_to":
        return torch.ops.aten.copy
    plain = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), plain, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if packet else []
    wanted = [str(x.type) for x in op._schema.arguments if not x.is_out]
    schemas = ((x, x._schema) for x in overloads if not x._schema.is_mutable)
    return next((x for x, s in schemas if [str(a.type) for a in s.arguments] == wanted), None)


class EscapeGuard(TorchFunctionMode):
    """Notices when a tensor's values leave PyTorch, where the recorder cannot follow them."""

    def __init__(self, recorder: OpRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder = getattr(function, "__name__", ""), self._recorder
        if name in _ESCAPES and recorder.read_quietly(args[0]).varies:
            place = recorder.places.here(name)
            if name == "tolist" and not (args[0].is_floating_point() or args[0].is_complex()):
                recorder.reads.append(place)
            else:
                where = f", at {place.file}:{place.line}," if place.file else ""
                recorder.refuse(
                    f"`{name}`{where} hands a tensor to code outside PyTorch, "
                    "which cannot be exported"
                )
        return function(*args, **(kwargs or {}))
