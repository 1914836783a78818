"""The ways to make a run smaller. Each stage offers attempts, the boldest first."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...ir import Builder, HloError, Instruction, Module, WindowDim, verify
from ...ir.builder import scalar_computation, without_dead_code
from ...ir.devices import depends_on_devices
from ...ir.manual import TO_GLOBAL, TO_LOCAL
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.readers.portable import without_layouts
from ...ir.rewrite import rewrite_module
from ...ir.types import F32, S32
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import convert, native, type_of
from ...ref.ops.control import chosen_branch
from ...ref.running import on_devices
from ...ref.scalar import MONOIDS
from ..transform.extract import Edit, extract
from ..transform.resize import cropped, on_fewer_devices, resized, sizes_in
from ..transform.retyping import retyped
from ..transform.runs import Run
from ..transform.shardings import per_device
from ..transform.surgery import entry_values, is_in_flight, live_after, with_entry, without_calls
from .sharding_edits import fewer_shardings, simpler_shardings
from .tuple_edits import narrower_tuples

Attempt = Callable[[], Run]

_PINNED_OPTIONS = frozenset(["isolated", "timeout", "python", "platform", "device", "cache"])
"""These say what is being tested, and where."""
RESPELT = {"gather": "dynamic-slice"}
"""What an edit may put in place of an op, to the same effect."""
_LATEST_TRIP = 16
_LARGEST_FOLDED = 64
_CAPS = (4, 33, 130, 515, 4100, 66_000)
"""Just past powers of two, so that the last tile of a kernel is partly full."""


class Editor:
    """A run that is being edited."""

    def __init__(self, run: Run) -> None:
        self.run, self.module, self.entry = run, run.module, run.module.entry
        self.work = [
            op for op in self.entry.instructions if op.opcode not in ("parameter", "constant")
        ]

    @cached_property
    def values(self) -> list[dict[Instruction, Any]]:
        return entry_values(self.module, self.run.device_args)

    def rebuilt(
        self,
        roots: Iterable[Instruction] = (),
        cut: Iterable[Instruction] = (),
        edit: Edit | None = None,
    ) -> Run:
        """A copy with other results, with an edit applied, or with some values passed in."""
        entry, cut, roots = self.entry, set(cut), list(roots) or [self.entry.root]
        given = [dict(zip(entry.parameters, args, strict=True)) for args in self.run.device_args]
        kept = [op for op in entry.instructions if op not in cut]
        edited, inputs = extract(self.module, kept, roots if roots[1:] else roots[0], edit=edit)
        # The edit may have left instructions and parameters unused.
        live = without_dead_code(edited.entry, lambda _: False)
        module, used = extract(edited, live.instructions, live.root, computation=live)
        sources = [inputs[parameter.attr("number")] for parameter in used]
        args = [tuple(own[x] for x in sources) for own in (self.values if cut else given)]
        return replace(self.run, module=module, device_args=args)

    def replacing(
        self, target: Instruction, build: Callable[[Builder, list[Instruction]], Instruction]
    ) -> Attempt:
        return lambda: self.rebuilt(edit=lambda b, op, xs: build(b, xs) if op is target else None)


def _halves(items: list[Any]) -> Iterator[list[Any]]:
    """Yield all the items, then each half, then each quarter, and so on down to single items."""
    size = len(items)
    while size:
        yield from (items[first : first + size] for first in range(0, len(items), size))
        size = size // 2 + size % 2 * (size > 1)


def _can_stand_alone(op: Instruction) -> bool:
    return bool(op.shape.leaves()) and not is_in_flight(op)


def around(editor: Editor, name: str) -> Iterator[Attempt]:
    """Keep the named instruction, with more and more of the instructions that feed it."""
    for root in (
        op for op in editor.entry.instructions if op.name == name and _can_stand_alone(op)
    ):
        kept, edge = {root}, {root}
        for depth in range(9):
            if depth in (0, 1, 2, 4, 8):
                cut = [op for op in editor.work if op not in kept and op.shape.is_array]
                yield partial(editor.rebuilt, [root], cut)
            edge = {x for op in edge for x in op.operands} - kept
            kept |= edge
        yield partial(editor.rebuilt, [root])


def _fewer_results(editor: Editor) -> Iterator[Attempt]:
    root = editor.entry.root
    results = list(root.operands) if root.opcode == "tuple" else []
    chunks = list(_halves(results))[1:]
    yield from (partial(editor.rebuilt, chunk) for chunk in chunks)
    for chunk in chunks[2:]:
        yield partial(editor.rebuilt, [op for op in results if op not in chunk])


def _earlier_ends(editor: Editor) -> Iterator[Attempt]:
    """Make an earlier instruction the root: half way, then three quarters of the way, and so on. In
    a small module, every instruction is tried.
    """
    ops = [op for op in editor.work if op is not editor.entry.root and _can_stand_alone(op)]
    left = len(ops) // 2
    while left > 2:
        yield partial(editor.rebuilt, live_after(editor.entry, ops[-left]))
        left //= 2
    yield from (partial(editor.rebuilt, [op]) for op in (ops if len(ops) <= 24 else ops[-3:]))


def _cuts(editor: Editor) -> Iterator[Attempt]:
    inner = [op for op in editor.work if op is not editor.entry.root and op.shape.is_array]
    yield from (partial(editor.rebuilt, cut=chunk) for chunk in _halves(inner))


def _one_trip(editor: Editor, loop: Instruction, trip: int) -> Run:
    """Extract the loop's body, with the reference's state at this trip as its arguments."""
    states, body = [own[loop.operands[0]] for own in editor.values], loop.attr("body")
    for _ in range(trip):
        states = on_devices(with_entry(editor.module, body), [[x] for x in states], Interpreter)
    alone = with_entry(editor.module, body)
    return replace(editor.run, module=alone, device_args=[(state,) for state in states])


def _first_step(editor: Editor, scan: Instruction) -> Run:
    """Extract the scan's computation, with the arguments of its first step."""
    (axis,), count = scan.attr("dimensions"), len(scan.operands) - scan.attr("num_carries")
    at = (*[slice(None)] * axis, -1 if scan.attr("is_reverse") else 0, ...)
    args = [
        tuple(own[x][at] if n < count else own[x] for n, x in enumerate(scan.operands))
        for own in editor.values
    ]
    alone = with_entry(editor.module, scan.attr("to_apply"))
    return replace(editor.run, module=alone, device_args=args)


def _bypasses(editor: Editor) -> Iterator[Attempt]:
    """Replace an op by an operand of its shape, a branch by one arm, or a loop by one trip."""
    for op in editor.work:
        if op.opcode == "while":
            yield editor.replacing(op, lambda b, xs, op=op: b.inline(op.attr("body"), xs))
            trips = (n for n in range(1, _LATEST_TRIP) if n & n - 1 == 0 or n < 4)
            yield from (partial(_one_trip, editor, op, trip) for trip in trips)
        elif op.opcode == "scan" and op.operands[0].shape.size:
            yield partial(_first_step, editor, op)
        elif op.opcode == "conditional":
            yield lambda op=op: _taken_branch(editor, op)
            # A compiler may crash on a branch that never runs.
            yield from (_branch(editor, op, n) for n in range(len(op.branches)))
        elif op.opcode == "async-done" and op.operands[0].opcode == "async-start":
            yield editor.replacing(op, lambda b, xs: b.inline(xs[0].attr("calls"), xs[0].operands))
        elif op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple":
            yield editor.replacing(op, lambda b, xs, op=op: b.element(xs[0], op.attr("index")))
        for n in [n for n, x in enumerate(op.operands) if x.shape == op.shape][:2]:
            yield editor.replacing(op, lambda _, xs, n=n: xs[n])


def _taken_branch(editor: Editor, op: Instruction) -> Run:
    return _branch(editor, op, chosen_branch(op, editor.values[0][op.operands[0]]))()


def _branch(editor: Editor, op: Instruction, n: int) -> Attempt:
    return editor.replacing(op, lambda b, xs: b.inline(op.branches[n], [xs[1 + n]]))


def _narrower_tuples(editor: Editor) -> Iterator[Attempt]:
    for edit in narrower_tuples(editor.module):
        yield lambda edit=edit: replace(editor.run, module=edit())


def _inside_loops(editor: Editor) -> Iterator[Attempt]:
    """Edit inside loops and branches, for a fault that disappears when they are inlined."""
    module = editor.module

    def edited(edit: Callable[..., Any], *args: Any) -> Attempt:
        return lambda: replace(editor.run, module=edit(module, *args))

    def bypassed(ops: list[Instruction], choice: int) -> Attempt:
        def edit(b: Builder, new: Instruction) -> Instruction | None:
            alike = [x for x in new.operands if x.shape == new.shape]
            return alike[choice % len(alike)] if b.origin in ops else None

        return edited(rewrite_module, edit, without_dead_code)

    def filled(ops: list[Instruction]) -> Attempt:
        def edit(b: Builder, new: Instruction) -> Instruction | None:
            return b.full(1, new.shape) if b.origin in ops else None

        return edited(rewrite_module, edit, without_dead_code)

    # Scalars are left alone, since they may be what ends a loop.
    inner = [op for c in module.entry.reachable[:-1] for op in c.instructions if op.shape.dims]
    passing = [op for op in inner if any(x.shape == op.shape for x in op.operands)]
    yield from (bypassed(chunk, choice) for chunk in _halves(passing) for choice in (0, 1))
    computed = [op for op in inner if any(x.opcode != "constant" for x in op.operands)]
    yield from map(filled, _halves([op for op in computed if not op.shape.is_dynamic]))


def _simpler_reducers(editor: Editor) -> Iterator[Attempt]:
    """Reduce just one of the root's arrays, with one op."""
    root = editor.entry.root
    if root.opcode not in ("reduce", "reduce-window") or len(root.called[0].instructions) <= 3:
        return
    count = len(root.operands) // 2

    def attempt(n: int, opcode: str) -> Attempt:
        shape = root.shape.leaves()[n]
        return editor.replacing(
            root,
            lambda b, xs: b.copy(
                root, xs[n::count], shape, to_apply=scalar_computation(opcode, shape.type)
            ),
        )

    used = sorted(MONOIDS & {op.opcode for op in root.called[0].instructions})
    opcodes = dict.fromkeys([*used, "add", "maximum"])
    yield from itertools.starmap(attempt, itertools.product(range(count), opcodes))


def _as_dynamic_slice(b: Builder, gather: Instruction, operands: list[Instruction]) -> Instruction:
    x, indices = operands
    flat, axes = b.reshape(indices, [indices.shape.size]), list(gather.attr("start_index_map"))
    starts = [
        b.reshape(b.slice(flat, 0, axes.index(axis), axes.index(axis) + 1), [])
        if axis in axes
        else b.constant(0, indices.shape.type)
        for axis in range(x.shape.rank)
    ]
    taken = b.op("dynamic-slice", x, *starts, dynamic_slice_sizes=gather.attr("slice_sizes"))
    return b.reshape(taken, gather.shape.dims)


def _simpler_ops(editor: Editor) -> Iterator[Attempt]:
    """Apply the rewrites that compilers do first, so that one fault always reduces to one form."""
    for op in (op for op in editor.work if op.shape.is_array and not op.shape.is_dynamic):
        is_known = bool(op.operands) and all(x.opcode == "constant" for x in op.operands)
        if is_known and op is not editor.entry.root and op.shape.size <= _LARGEST_FOLDED:
            yield editor.replacing(op, lambda b, _, op=op: b.constant(editor.values[0][op]))
        if op.opcode == "gather" and op.shape.size == math.prod(op.attr("slice_sizes")) > 0:
            yield editor.replacing(op, lambda b, xs, op=op: _as_dynamic_slice(b, op, xs))


def _plainer(editor: Editor) -> Iterator[Attempt]:
    """Remove edge cases, so that any that remains is known to be part of the fault."""
    run, module = editor.run, editor.module

    def without_layout(b: Builder, op: Instruction) -> Instruction:
        return b.copy(op, op.operands, without_layouts(op.shape))

    if any(leaf.layout for op in module.entry.walk() for leaf in op.shape.leaves()):
        plain = partial(rewrite_module, module, without_layout, without=ENTRY_ATTRIBUTES)
        yield lambda: replace(run, module=plain())
    constants = [
        op for op in editor.entry.instructions if op.opcode == "constant" and op.shape.dims
    ]
    yield from (partial(editor.rebuilt, cut=chunk) for chunk in _halves(constants))
    for old in dict.fromkeys(op.shape.type for op in editor.entry.instructions):
        new = F32 if old.is_float else S32 if old.is_integer else old
        if new is not old:
            yield partial(retyped, run, old, new)
    for op in (op for op in editor.work if op.opcode == "dot" and "algorithm" in op.attributes):
        dot = replace(op, attributes={k: v for k, v in op.attributes.items() if k != "algorithm"})
        yield editor.replacing(op, lambda b, xs, dot=dot: b.copy(dot, xs))
    root = editor.entry.root
    for field, usual in WindowDim._field_defaults.items() if "window" in root.attributes else ():
        window = tuple(dim._replace(**{field: usual}) for dim in root.attr("window"))
        if window != root.attr("window"):
            yield editor.replacing(
                root, lambda b, xs, window=window: _with(b, root, xs, window=window)
            )


def _with(b: Builder, op: Instruction, operands: list[Instruction], **changes: Any) -> Instruction:
    attributes = {**op.attributes, **changes}
    return b.op(
        op.opcode, *operands, result_type=op.shape.leaves()[0].type, name=op.name, **attributes
    )


def _fitted(run: Run, module: Module) -> Run:
    shapes = [p.shape for p in module.entry.parameters]
    args = [tuple(map(cropped, args, shapes)) for args in run.device_args]
    return replace(run, module=module, device_args=args)


def _capped(run: Run, most: int) -> Run:
    module = run.module
    for old in (size for size in sizes_in(module) if size > most):
        with suppress(HloError):
            verify(smaller := resized(module, old, most))
            module = smaller
    return _fitted(run, module)


def much_smaller(run: Run) -> Iterator[Attempt]:
    """Shrink all sizes at once, so that a large run is never retried at nearly its full cost."""
    sizes = sizes_in(run.module)
    yield from (partial(_capped, run, most) for most in _CAPS if sizes and 2 * most <= sizes[0])


def _smaller_shapes(editor: Editor) -> Iterator[Attempt]:
    for old in sizes_in(editor.module):
        for new in sorted({1, 2, old // 2, old // 2 + 1, *[old - 1] * (old < 8)} - {old}):
            yield lambda old=old, new=new: _fitted(editor.run, resized(editor.module, old, new))


def _simpler_setup(editor: Editor) -> Iterator[Attempt]:
    run, module, devices = editor.run, editor.module, len(editor.run.device_args)
    if any(op.opcode in ("call", "fusion") for op in module.entry.walk()):
        yield lambda: replace(run, module=without_calls(module))
    if devices > 1 and not depends_on_devices(module):
        single = module.with_entry(module.entry, without=["replica_count", "num_partitions"])
        for args in run.device_args:
            yield partial(replace, run, module=single, device_args=[args])
    for count in range(2, devices):
        yield lambda n=count: replace(
            run, module=on_fewer_devices(module, n), device_args=run.device_args[:n]
        )


def _regions_alone(editor: Editor) -> Iterator[Attempt]:
    """Extract each manual region as a per-device program, with each device's actual inputs."""
    run = editor.run

    def alone(end: Instruction) -> Run:
        spread = Editor(replace(run, device_args=[*run.device_args] * run.module.num_partitions))
        starts = [op for op in editor.work if op.attr("custom_call_target") in TO_LOCAL]
        cut = spread.rebuilt(end.operands, starts)
        return replace(cut, module=per_device(without_calls(cut.module)))

    ends = [op for op in editor.work if op.attr("custom_call_target") in TO_GLOBAL]
    yield from (partial(alone, end) for end in ends if end.operands and len(run.device_args) == 1)


def _fewer_options(editor: Editor) -> Iterator[Attempt]:
    options = editor.run.options
    for chunk in _halves([name for name in options if name not in _PINNED_OPTIONS]):
        kept = {name: value for name, value in options.items() if name not in chunk}
        yield partial(replace, editor.run, options=kept)


def _simplified(x: Any, how: str) -> Any:
    if x is None:
        return None
    if how == "ones":
        return np.ones_like(x)
    if not type_of(x).is_float:
        return x
    with np.errstate(all="ignore"):
        return convert(np.clip(np.rint(np.nan_to_num(native(x))), -9, 9), type_of(x))


def _simpler_values(editor: Editor) -> Iterator[Attempt]:
    run = editor.run
    for n, parameter in enumerate(editor.entry.parameters):
        for how in ("ones", "whole"):
            args = [
                (
                    *old[:n],
                    parameter.shape.nest(_simplified(x, how) for x in flatten(old[n])),
                    *old[n + 1 :],
                )
                for old in run.device_args
            ]
            simpler = replace(run, device_args=args)
            if simpler.fingerprint() == run.fingerprint():
                break
            yield lambda simpler=simpler: simpler


STRUCTURE = (
    _simpler_setup,
    lambda editor: fewer_shardings(editor.run, _halves),
    _regions_alone,
    _fewer_results,
    _earlier_ends,
    _cuts,
    _bypasses,
    _narrower_tuples,
    _inside_loops,
)
DETAILS = (
    _fewer_options,
    lambda editor: simpler_shardings(editor.run),
    _simpler_reducers,
    _smaller_shapes,
    _simpler_ops,
    _plainer,
    _simpler_values,
)
