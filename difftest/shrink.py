"""Shrinks a failing run, by edits to the IR that keep it failing in the same way."""

import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..ir import Builder, HloError, Instruction, Module, verify
from ..ir.builder import scalar_computation, without_dead_code
from ..ir.devices import depends_on_devices
from ..ir.rewrite import rewrite_module
from ..ir.values import flatten
from ..ref.numerics import convert, native, type_of
from ..ref.ops.control import chosen_branch
from ..ref.scalar import MONOIDS
from .resize import cropped, resized, sizes_in
from .surgery import entry_values, with_entry, without_calls
from .verdict import DeviceArgs


@dataclass(frozen=True)
class Run:
    module: Module
    device_args: DeviceArgs
    options: Mapping[str, Any] = field(default_factory=dict)

    def fingerprint(self) -> bytes:
        leaves = flatten(tuple(map(tuple, self.device_args)))
        data = b"".join(np.asarray(x).tobytes() for x in leaves if x is not None)
        return hashlib.sha256(f"{self.module}{self.options}".encode() + data).digest()

    @property
    def instructions(self) -> int:
        return sum(1 for _ in self.module.entry.walk())


Edit = Callable[[Builder, Instruction, list[Instruction]], Instruction | None]
Attempt = Callable[[], Run]


def _rebuilt(
    run: Run,
    root: Instruction | None = None,
    cut: Iterable[Instruction] = (),
    edit: Edit | None = None,
) -> Run:
    """A copy with another root, with some values passed in as parameters, or with an edit
    applied.
    """
    entry, cut = run.module.entry, set(cut)
    known = (
        entry_values(run.module, run.device_args)
        if cut
        else [dict(zip(entry.parameters, args, strict=True)) for args in run.device_args]
    )
    b, values, sources = Builder(entry.name), {}, {}
    for op in entry.instructions:
        if op in cut or op.opcode == "parameter":
            values[op] = b.parameter(op.shape, op.name)
            sources[values[op]] = op
        else:
            operands = [values[x] for x in op.operands]
            values[op] = (edit and edit(b, op, operands)) or b.copy(op, operands)
    draft = without_dead_code(b.build(values[root or entry.root]), lambda _: False)
    used = [p for p in draft.parameters if draft.users[p] or p is draft.root]
    final, copies = Builder(entry.name), {}
    for op in draft.instructions:
        if op.opcode != "parameter" or op in used:
            copies[op] = (
                final.parameter(op.shape, op.name)
                if op in used
                else final.copy(op, [copies[x] for x in op.operands])
            )
    args = [tuple(own[sources[p]] for p in used) for own in known]
    return replace(
        run, module=with_entry(run.module, final.build(copies[draft.root])), device_args=args
    )


def _halves(items: list[Any]) -> Iterator[list[Any]]:
    """All of them, then each half, each quarter, and so on down to each one."""
    size = len(items)
    while size:
        yield from (items[first : first + size] for first in range(0, len(items), size))
        size = size // 2 + size % 2 * (size > 1)


def _is_work(op: Instruction) -> bool:
    return op.opcode not in ("parameter", "constant")


def _earlier_roots(run: Run) -> Iterator[Attempt]:
    entry = run.module.entry
    for op in dict.fromkeys([*entry.root.operands, *filter(_is_work, entry.instructions)]):
        if op is not entry.root and op.shape.leaves() and not op.opcode.endswith("-start"):
            yield lambda op=op: _rebuilt(run, root=op)
    for x in (
        entry.root.operands if entry.root.opcode == "tuple" and len(entry.root.operands) > 2 else ()
    ):
        keep = [n for n, other in enumerate(entry.root.operands) if other is not x]
        yield lambda keep=keep: _rebuilt(
            run,
            edit=lambda b, op, xs: (
                b.op("tuple", *(xs[n] for n in keep)) if op is entry.root else None
            ),
        )


def _cuts(run: Run) -> Iterator[Attempt]:
    entry = run.module.entry
    inner = [
        op
        for op in entry.instructions
        if _is_work(op) and op is not entry.root and op.shape.is_array
    ]
    for chunk in _halves(inner):
        yield lambda chunk=chunk: _rebuilt(run, cut=chunk)


def _bypasses(run: Run) -> Iterator[Attempt]:
    """Replace an op by an operand of its shape, a branch by one arm, or a loop by one trip."""

    def replacing(
        target: Instruction, build: Callable[[Builder, list[Instruction]], Instruction]
    ) -> Attempt:
        return lambda: _rebuilt(run, edit=lambda b, op, xs: build(b, xs) if op is target else None)

    for op in run.module.entry.instructions:
        if op.opcode == "while":
            yield replacing(op, lambda b, xs, op=op: b.inline(op.attr("body"), xs))
        elif op.opcode == "conditional":
            taken = chosen_branch(op, entry_values(run.module, run.device_args)[0][op.operands[0]])
            yield replacing(op, lambda b, xs, op=op, n=taken: b.inline(op.branches[n], [xs[1 + n]]))
        elif op.opcode == "async-done" and op.operands[0].opcode == "async-start":
            yield replacing(op, lambda b, xs: b.inline(xs[0].attr("calls"), xs[0].operands))
        elif op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple":
            yield replacing(op, lambda b, xs, op=op: b.element(xs[0], op.attr("index")))
        for n in [n for n, x in enumerate(op.operands) if x.shape == op.shape][:2]:
            yield replacing(op, lambda _, xs, n=n: xs[n])


def _inner_bypasses(run: Run) -> Iterator[Attempt]:
    """The same inside loops and branches."""
    module = run.module
    for op in (
        op for computation in module.entry.reachable[:-1] for op in computation.instructions
    ):
        for n in [n for n, x in enumerate(op.operands) if x.shape == op.shape and op.shape.dims][
            :2
        ]:
            yield lambda op=op, n=n: replace(
                run,
                module=rewrite_module(
                    module,
                    lambda b, new: new.operands[n] if b.origin is op else None,
                    without_dead_code,
                ),
            )


def _simpler_reducers(run: Run) -> Iterator[Attempt]:
    """Reduce just one of the root's arrays, with one op."""
    root = run.module.entry.root
    if root.opcode not in ("reduce", "reduce-window") or len(root.called[0].instructions) <= 3:
        return
    count = len(root.operands) // 2

    def attempt(n: int, opcode: str) -> Run:
        shape = root.shape.leaves()[n]
        reducer = scalar_computation(opcode, shape.type)
        return _rebuilt(
            run,
            edit=lambda b, op, xs: (
                b.copy(op, xs[n::count], shape, to_apply=reducer) if op is root else None
            ),
        )

    used = sorted(MONOIDS & {op.opcode for op in root.called[0].instructions})
    for n, opcode in itertools.product(range(count), dict.fromkeys([*used, "add", "maximum"])):
        yield partial(attempt, n, opcode)


def _smaller_shapes(run: Run) -> Iterator[Attempt]:
    def attempt(old: int, new: int) -> Run:
        module = resized(run.module, old, new)
        shapes = [p.shape for p in module.entry.parameters]
        return replace(
            run,
            module=module,
            device_args=[tuple(map(cropped, args, shapes)) for args in run.device_args],
        )

    for old in sizes_in(run.module):
        for new in sorted({1, 2, old // 2, old // 2 + 1, *[old - 1] * (old < 8)} - {old}):
            yield lambda old=old, new=new: attempt(old, new)


def _simpler_setup(run: Run) -> Iterator[Attempt]:
    module = run.module
    if any(op.opcode in ("call", "fusion") for op in module.entry.walk()):
        yield lambda: replace(run, module=without_calls(module))
    if len(run.device_args) > 1 and not depends_on_devices(module):
        single = module.with_entry(module.entry, without=["replica_count", "num_partitions"])
        yield from (
            lambda args=args: replace(run, module=single, device_args=[args])
            for args in run.device_args
        )
    for name in run.options:
        yield lambda name=name: replace(
            run, options={k: v for k, v in run.options.items() if k != name}
        )


def _simpler_values(run: Run) -> Iterator[Attempt]:
    def simplified(x: Any, how: str) -> Any:
        if x is None or how == "ones":
            return x if x is None else np.ones_like(x)
        return (
            convert(np.clip(np.rint(np.nan_to_num(native(x))), -9, 9), type_of(x))
            if type_of(x).is_float
            else x
        )

    for n, parameter in enumerate(run.module.entry.parameters):
        for how in ("ones", "whole"):
            with np.errstate(all="ignore"):
                values = [
                    parameter.shape.nest(simplified(x, how) for x in flatten(args[n]))
                    for args in run.device_args
                ]
            args = [
                (*old[:n], value, *old[n + 1 :])
                for old, value in zip(run.device_args, values, strict=True)
            ]
            pairs = zip(
                flatten(tuple(args)), flatten(tuple(map(tuple, run.device_args))), strict=True
            )
            if all(a is b or a.tobytes() == b.tobytes() for a, b in pairs):
                break
            yield lambda args=args: replace(run, device_args=args)


_STAGES = (
    _simpler_setup,
    _earlier_roots,
    _cuts,
    _bypasses,
    _inner_bypasses,
    _simpler_reducers,
    _smaller_shapes,
    _simpler_values,
)


def shrink(run: Run, still_fails: Callable[[Run], bool], seconds: float = 120) -> Run:
    """No edit adds anything and no run is tried twice, so this ends; `seconds` cuts it short."""
    deadline, tried = time.monotonic() + seconds, {run.fingerprint()}

    def first_success(attempts: Iterator[Attempt]) -> Run | None:
        for attempt in attempts:
            if time.monotonic() > deadline:
                break
            try:
                candidate = attempt()
                verify(candidate.module)
                if (fingerprint := candidate.fingerprint()) not in tried:
                    tried.add(fingerprint)
                    if still_fails(candidate):
                        return candidate
            except HloError:
                continue
        return None

    progress = True
    while progress:
        progress = False
        for stage in _STAGES:
            while smaller := first_success(stage(run)):
                run, progress = smaller, True
    return run
