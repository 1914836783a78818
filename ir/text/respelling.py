"""Respells HLO's rarer forms as they are read, so that nothing later has to know them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..builder import Builder
from ..errors import ParseError, VerifyError
from ..module import Computation, Instruction
from ..ops import infer_shape
from ..rewrite import Rewrite
from ..shapes import Shape
from .precisions import may_mix_precisions, with_one_precision
from .tiles import tiles_of, untiled_bitcast

_SHAPE_IS_IGNORED = frozenset("send send-done recv recv-done outfeed".split())
"""XLA works out the shapes of these ops, whatever is written."""
_KEPT = ("metadata", "sharding", "control-predecessors")


def _as_xla_reads(op: Instruction) -> Instruction:
    """Drop `channel_id=0` from a transfer between devices, since XLA reads that as no channel."""
    if op.attr("channel_id") == 0 and not op.attr("is_host_transfer"):
        op = replace(op, attributes={k: v for k, v in op.attributes.items() if k != "channel_id"})
    return op if (shape := infer_shape(op)) == op.shape else replace(op, shape=shape)


def _open_transfers(callee: Computation) -> list[Instruction]:
    results = callee.root.operands if callee.root.opcode == "tuple" else [callee.root]
    has_ends = any(op.opcode in ("send-done", "recv-done") for op in callee.instructions)
    return [] if has_ends else [op for op in results if op.opcode in ("send", "recv")]


def _group_of_transfers(b: Builder, op: Instruction) -> Instruction:
    """End a group's transfers with the group, and read what was received from their states."""
    inner, callee = Builder(op.attr("calls").name), op.attr("calls")
    root = inner.inline(callee, [inner.parameter(p.shape, p.name) for p in callee.parameters])
    results = []
    for state in root.operands if root.opcode == "tuple" else [root]:
        if state.opcode in ("send", "recv"):
            kept = {
                k: v for k, v in state.attributes.items() if k in ("channel_id", "is_host_transfer")
            }
            done = inner.op(f"{state.opcode}-done", state, **kept)
            if state.opcode == "recv":
                state = _state(inner, state, inner.element(done, 0))
        results.append(state)
    finished = inner.build(inner.op("tuple", *results) if root.opcode == "tuple" else results[0])
    return b.copy(op, op.operands, calls=finished)


def _state(b: Builder, op: Instruction, *known: Instruction) -> Instruction:
    """Build the state of an op in flight from what is known of it, with zeros for the rest."""
    return b.op("tuple", *known, *(b.zeros(s) for s in op.shape.elements[len(known) :]))


def _slots(
    b: Builder, buffers: Instruction, offsets: Instruction
) -> list[tuple[int, list[Instruction]]]:
    """Return the buffer's number and the start of each slice that a permute in place moves."""
    slots, starts = [], [offsets]
    if buffers.shape.is_tuple:
        starts = [b.element(offsets, n) for n in range(len(buffers.shape.elements))]
    for n, (buffer, own) in enumerate(zip(buffers.shape.leaves(), starts, strict=True)):
        scalars = b.leaves(own)
        slots += [(n, scalars[k : k + buffer.rank]) for k in range(0, len(scalars), buffer.rank)]
    return slots


def _permute_in_place(b: Builder, op: Instruction) -> Instruction:
    """Expand a permute in place, in which a device's nth pair sends or receives its nth slice."""
    source, output, source_offsets, output_offsets = op.operands
    reads, writes = _slots(b, source, source_offsets), _slots(b, output, output_offsets)
    inputs, results, sizes = b.leaves(source), b.leaves(output), op.attr("slice_sizes")
    seen, rounds = Counter(), defaultdict(list)
    for pair in op.attr("source_target_pairs"):
        rounds[seen["from", pair[0]], seen["to", pair[1]]].append(pair)
        seen.update([("from", pair[0]), ("to", pair[1])])
    channel = {"channel_id": op.attr("channel_id")} if "channel_id" in op.attributes else {}
    for (read, write), pairs in rounds.items():
        (n, start), (m, place) = reads[read], writes[write]
        part = b.op("dynamic-slice", inputs[n], *start, dynamic_slice_sizes=sizes[read])
        part, arrived = (
            b.op("collective-permute", x, source_target_pairs=pairs, **channel)
            for x in (part, b.constant(True))
        )
        updated = b.op("dynamic-update-slice", results[m], part, *place)
        results[m] = b.op("select", arrived, updated, results[m])
    return b.pack(output.shape, results)


def _reduction_to_a_tuple_of_one(b: Builder, op: Instruction) -> Instruction:
    inner, reducer = Builder(op.attr("to_apply").name), op.attr("to_apply")
    root = inner.inline(reducer, [inner.parameter(p.shape) for p in reducer.parameters])
    plain = inner.build(inner.leaves(root)[0])
    return b.op("tuple", b.copy(op, op.operands, op.shape.elements[0], to_apply=plain))


def binds_late(shape: Shape, operands: Sequence[Instruction], callee: Computation) -> bool:
    """Say whether an asynchronous start leaves operands, or part of its result, to its updates."""
    if len(shape.elements) < 2:
        return False
    bound, result = shape.elements[1], callee.root.shape
    is_part = bound.is_tuple and len(bound.elements) < (
        len(result.elements) if result.is_tuple else 1
    )
    return len(operands) < len(callee.parameters) or is_part


class Respeller:
    """Rewrites XLA's looser spellings as plain ones. It must see every instruction, in order."""

    def __init__(self) -> None:
        self._in_flight: dict[Instruction, Computation | None] = {}
        """The states that have become plain tuples, each with what has yet to be called."""
        self._unfinished: dict[Computation, Instruction] = {}

    def respelled(self, op: Instruction) -> list[Instruction]:
        """Return the instructions that replace `op`. The last of them has its name."""
        try:
            if op.opcode in _SHAPE_IS_IGNORED:
                return [_as_xla_reads(op)]
            rewrite = self._rewrite_for(op)
            if rewrite is None:
                return [op]
            b = Builder()
            b.origin = replace(op, name=f"{op.name}.plain")
            made = rewrite(b, b.origin)
        except (VerifyError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError):
            return [op]  # The op is malformed, and the verifier will say how.
        if made is None:
            return [op]
        if not b.instructions or made is not b.instructions[-1]:
            made = b.op("copy", made)
        kept = {name: op.attributes[name] for name in _KEPT if name in op.attributes}
        last = replace(made, name=op.name, shape=op.shape, attributes={**made.attributes, **kept})
        if b.origin in self._in_flight:
            self._in_flight[last] = self._in_flight.pop(b.origin)
        return [*b.instructions[:-1], last]

    def _rewrite_for(self, op: Instruction) -> Rewrite | None:
        if (
            not op.opcode.endswith(("-start", "-update", "-done"))
            or op.opcode == "all-reduce-start"
        ):
            if op.opcode == "collective-permute" and op.attr("slice_sizes"):
                return _permute_in_place
            if op.opcode in ("reduce", "reduce-window") and len(op.shape.elements) == 1:
                return _reduction_to_a_tuple_of_one
            if op.opcode == "bitcast" and tiles_of(op.shape):
                return untiled_bitcast
            return with_one_precision if may_mix_precisions(op) else None
        if op.opcode == "async-start":
            if binds_late(op.shape, op.operands, op.attr("calls")):
                return self._start
            return _group_of_transfers if _open_transfers(op.attr("calls")) else None
        if op.opcode.endswith("-start"):
            return self._start if op.attr("slice_sizes") else None
        if op.opcode == "async-update" and op.shape != op.operands[0].shape:
            return self._update
        if op.operands[0] in self._in_flight:
            return self._update if op.opcode == "async-update" else self._done
        return None

    def _start(self, b: Builder, op: Instruction) -> Instruction:
        callee = self._in_flight[op] = op.attr("calls")
        if callee is None:
            return _state(b, op, op.operands[0], _permute_in_place(b, op))
        self._unfinished[callee] = op
        return _state(b, op, b.op("tuple", *op.operands))

    def _update(self, b: Builder, op: Instruction) -> Instruction:
        state, *late = op.operands
        callee = self._in_flight[op] = self._in_flight.get(state)
        if callee is None:
            (state,) = op.operands
            return _state(b, op, b.element(state, 0), b.element(state, 1))
        return _state(b, op, b.op("tuple", *b.element(state, 0).operands, *late))

    def _done(self, b: Builder, op: Instruction) -> Instruction:
        (state,) = op.operands
        if (callee := self._in_flight[state]) is None:
            return b.element(state, 1)
        self._unfinished.pop(callee, None)
        return b.op("call", *b.element(state, 0).operands, to_apply=callee)

    def finish(self) -> None:
        for start in self._unfinished.values():
            message = "an op that gets operands or its result late must end where it starts"
            raise ParseError(f"%{start.name.removesuffix('.plain')}: {message}", start.location)
