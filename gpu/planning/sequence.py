"""Turns a fused module into thunks.

Every value gets a buffer of its own, and every update in place, loop state and result starts as a
copy. That is always right; buffer assignment then removes the copies that it can.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...ir import Computation, Instruction, Module, Shape
from ...ir.ops.external import is_python_callback
from ...ir.types import U32
from ...ir.values import array_leaves, flatten
from ..analysis import marks
from ..analysis.predicates import is_collective, updated_in_place
from ..analysis.structure import computation_key
from ..codegen.elements import unsupported
from ..codegen.kernel import MAX_DIRECT_ARGUMENTS, Kernel
from ..custom_calls import CUSTOM_KERNELS, Extent
from ..devices.base import Dim3
from ..emit.choose import Chooser, emit_custom_call, emit_fusion
from ..emit.peer import MAX_BLOCKS, emit_barrier, emit_one_shot_all_reduce, emit_one_shot_ragged
from ..emit.steps import Step
from ..lower.collective import ONE_SHOT_PEERS, transfer_pairs
from ..options import Options, Topology
from ..passes.trip_counts import counted_trips
from ..runtime import thunks
from ..runtime.thunks import Await, Buffer, Collective, Copy, KernelLaunch, PeerArea, Thunk
from .buffers import aligned
from .callbacks import call_back
from .schedule import schedule


def buffers_of(value: Any) -> list[Buffer]:
    """A value is a buffer, a tuple of values, or None for a token."""
    return [leaf for leaf in flatten(value) if leaf]


def _overwritable(kernel: Kernel, buffers: list[Buffer]) -> list[tuple[Buffer, Buffer]]:
    """A buffer that is passed twice must be safe under both its numbers."""
    return [
        (buffers[old], buffers[new])
        for old, new in sorted(kernel.overwritable)
        if all(
            (n, new) in kernel.overwritable for n, _ in kernel.buffers if buffers[n] is buffers[old]
        )
    ]


def _users_kernel(op: Instruction, reads: list[Buffer], writes: list[Buffer]) -> Thunk:
    kernel = CUSTOM_KERNELS[op.attr("custom_call_target")]
    grid, block = (_dim3(extent) for extent in kernel.launch(op))
    arguments = reads + writes
    return KernelLaunch(op, reads, writes, kernel.name, grid, block, arguments, 0, kernel.source)


def _dim3(extent: Extent) -> Dim3:
    x, y, z, *_ = *map(int, np.ravel(extent)), 1, 1
    return x, y, z


class Sequencer:
    def __init__(
        self, module: Module, options: Options, topology: Topology, choose: Chooser | None = None
    ) -> None:
        self.options, self.topology, self.choose = options, topology, choose
        self.steps: dict[KernelLaunch, Step] = {}
        """The emitters' launches. They are named once it is known which buffers overlap."""
        self.overwritable: dict[Thunk, list[tuple[Buffer, Buffer]]] = {}
        self._emitted: dict[Hashable, list[Step]] = {}
        self.constants: dict[Buffer, bytes] = {}
        self.symmetric_bytes = 0
        self._areas: dict[Hashable, PeerArea] = {}
        self.thunks: list[Thunk] = []
        self._in_flight: Collective | None = None
        entry = module.entry
        arguments = [
            self._fresh(p.shape, f"argument{n}", "argument") for n, p in enumerate(entry.parameters)
        ]
        self.arguments: list[Buffer | None] = flatten(tuple(arguments))
        self.results: list[Buffer | None] = flatten(
            self._fresh(entry.root.shape, "result", "result")
        )
        paths = entry.root.shape.paths()
        for alias in module.attributes.get("input_output_alias", ()):
            given = arguments[alias.parameter]
            for index in alias.path:
                given = given[index]
            slots = [n for n, path in enumerate(paths) if path[: len(alias.output)] == alias.output]
            for slot, buffer in zip(slots, flatten(given), strict=False):
                if buffer and buffer.size == entry.root.shape.leaves()[slot].nbytes:
                    self.results[slot] = buffer
        self._move(entry.root, self._computation(entry, arguments), tuple(self.results))

    @staticmethod
    def _fresh(shape: Shape, name: str, kind: Any = "temporary") -> Any:
        names = (name + "".join(f".{n}" for n in path) for path in shape.paths())
        pairs = zip(names, shape.leaves(), strict=True)
        return shape.nest(Buffer(n, s.nbytes, kind) if s.is_array else None for n, s in pairs)

    def _add(self, thunk: Thunk) -> None:
        flying = self._in_flight
        # Two collectives on two streams could each wait for the other on another device.
        if flying and (
            not isinstance(thunk, KernelLaunch | Copy) or set(flying.writes) & set(thunk.reads)
        ):
            self._land()
        self.thunks.append(thunk)

    def _land(self) -> None:
        if flying := self._in_flight:
            self.thunks.append(Await(flying.op, flying.reads + flying.writes, []))
            self._in_flight = None

    def _move(self, op: Instruction, sources: Any, targets: Any) -> None:
        """Copy as if all at once: a source may be another copy's target."""
        self._land()
        moves = zip(buffers_of(sources), buffers_of(targets), strict=True)
        pairs = [(s, t) for s, t in moves if s is not t and t.size]
        overwritten = {target for _, target in pairs}
        for n, (source, target) in enumerate(pairs):
            if source in overwritten:
                pairs[n] = Buffer(source.name, source.size), target
                self._add(Copy(op, [source], [pairs[n][0]]))
        for source, target in pairs:
            self._add(Copy(op, [source], [target]))

    def _computation(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        values = dict(zip(computation.parameters, arguments, strict=True))
        for op in schedule(computation):
            if op not in values:
                values[op] = self._instruction(op, [values[x] for x in op.operands])
        self._land()
        return values[computation.root]

    def _nested(
        self, op: Instruction, computation: Computation, argument: Any, result: Any
    ) -> list[Thunk]:
        self._land()
        outer, self.thunks = self.thunks, []
        self._move(op, self._computation(computation, [argument]), result)
        inner, self.thunks = self.thunks, outer
        return inner

    def _constant(self, op: Instruction, shape: Shape, data: bytes) -> Buffer:
        buffer = Buffer(op.name, shape.nbytes, "constant")
        self.constants[buffer] = data
        return buffer

    def _instruction(self, op: Instruction, operands: list[Any]) -> Any:
        if op.opcode == "tuple":
            return tuple(operands)
        if op.opcode == "get-tuple-element":
            return operands[0][op.attr("index")]
        if op.opcode == "reshape":
            return operands[0]
        if op.opcode == "constant":
            data = b"" if op.attr("value") is None else op.attr("value").tobytes()
            return op.shape.nest(self._constant(op, leaf, data) for leaf in op.shape.leaves())
        if op.opcode == "while":
            return self._while(op, operands[0])
        if op.opcode.startswith(("send", "recv")):
            return self._transfer(op, operands[0])
        result = self._fresh(op.shape, op.name)
        reads, writes = buffers_of(tuple(operands)), buffers_of(result)
        if op.opcode == "fusion":
            self._fusion(op, operands, writes)
        elif op.opcode == "conditional":
            branches = [
                self._nested(op, branch, x, result)
                for branch, x in zip(op.branches, operands[1:], strict=True)
            ]
            self._add(thunks.Branch(op, [operands[0]], [], branches))
        elif op.opcode == "infeed":
            self._add(thunks.Infeed(op, [], writes, op.shape.elements[0]))
        elif op.opcode == "outfeed":
            self._add(thunks.Outfeed(op, reads, [], op.operands[0].shape))
        elif op.opcode == "replica-id":
            self._add(thunks.DeviceId(op, [], writes))
        elif op.opcode == "rng-get-and-update-state":
            self._add(thunks.RngUpdate(op, [], writes, op.attr("delta")))
        elif op.opcode == "custom-call":
            self._custom_call(op, reads, writes)
        elif is_collective(op) and "collectives" not in self.options.disable and op.shape.is_array:
            self._collective(op, reads, writes)
        elif op.opcode != "after-all":
            raise unsupported(op, "it has no kernel at this point")
        return result

    def _fusion(self, op: Instruction, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        if not any(output.size for output in outputs):
            return
        fusion = op.attr("calls")
        starts = [inputs[x.attr("number")] for x in updated_in_place(fusion.root)]
        for start, output in zip(starts, outputs, strict=False):
            self._add(Copy(op, [start], [output]))
        if (key := computation_key(fusion)) not in self._emitted:
            self._emitted[key] = emit_fusion(fusion, self.options, self.choose)
        launches: list[KernelLaunch] = []
        for n, step in enumerate(self._emitted[key]):
            numbers = [number for number, _ in step.kernel.buffers]
            reads = [inputs[k] for k in numbers if k < len(inputs)] + outputs * bool(starts or n)
            launches.append(launch := self._launch(op, reads, outputs, step))
            buffers = [(inputs + outputs)[k] for k in numbers]
            pointers = [tuple(buffers)] if len(buffers) > MAX_DIRECT_ARGUMENTS else buffers
            maps = step.kernel.tensor_maps(inputs + outputs)
            launch.arguments = [*pointers, *map(np.int32, step.integers), *maps]
            self.overwritable[launch] = _overwritable(step.kernel, inputs + outputs)
            self._add(launch)
        if launches:  # Where an observer finds the fusion's values.
            read = {buffer for launch in launches for buffer in launch.reads}
            copied_to = dict(zip(starts, outputs, strict=False))
            launches[0].operands = [b if b in read else copied_to.get(b) for b in inputs]
            launches[-1].results = outputs

    def _custom_call(self, op: Instruction, reads: list[Buffer], writes: list[Buffer]) -> None:
        if op.attr("custom_call_target") in CUSTOM_KERNELS:
            self._add(_users_kernel(op, reads, writes))
        elif is_python_callback(op):
            self._add(thunks.HostCall(op, reads, writes, partial(call_back, op)))
        else:
            for step in emit_custom_call(op):
                written = writes + [Buffer(f"{op.name}.scratch", s.nbytes) for s in step.scratch]
                launch = self._launch(op, reads, written, step)
                launch.arguments = [(reads + written)[n] for n, _ in step.kernel.buffers]
                self._add(launch)

    def _launch(
        self, op: Instruction, reads: list[Buffer], writes: list[Buffer], step: Step
    ) -> KernelLaunch:
        launch = KernelLaunch(op, reads, writes, "", *step.kernel.extents)
        launch.shared_bytes, self.steps[launch] = step.kernel.shared_bytes, step
        return launch

    def _while(self, op: Instruction, initial: Any) -> Any:
        body, state = op.attr("body"), self._fresh(op.shape, op.name)
        if body.root.opcode == "tuple":  # What the body passes through is never written.
            passed = [
                x.operands == body.parameters and x.attr("index") == n
                for n, x in enumerate(body.root.operands)
            ]
            state = tuple(
                old if same else new for old, new, same in zip(initial, state, passed, strict=True)
            )
        self._move(op, initial, state)
        trips, predicate = counted_trips(op), Buffer(f"{op.name}.predicate", 1)
        reads = [predicate] if trips is None else []
        condition = self._nested(op, op.attr("condition"), state, predicate) if reads else []
        self._add(
            thunks.Loop(op, reads, [], condition, self._nested(op, body, state, state), trips)
        )
        return state

    def _transfer(self, op: Instruction, operand: Any) -> Any:
        is_host, start = op.attr("is_host_transfer"), op.opcode in ("send", "recv")
        receives = op.opcode == ("recv" if is_host else "recv-done")
        data = self._fresh(op.shape.elements[0], op.name) if receives else None
        reads = buffers_of(operand) if op.opcode == "send" else []
        if not is_host:
            arrays = array_leaves(op.shape.elements[0]) if op.opcode == "recv" else []
            route = op.attr("channel_id") or 0, transfer_pairs(op) if start else ()
            sizes = [array.nbytes for array in arrays]
            self._add(thunks.Transfer(op, reads, buffers_of(data), op.opcode, *route, sizes))
        elif op.opcode == "send":
            self._add(thunks.Outfeed(op, reads, [], op.operands[0].shape))
        elif op.opcode == "recv":
            self._add(thunks.Infeed(op, [], buffers_of(data), op.shape.elements[0]))
        if not start:
            return (data or operand[0], None) if op.opcode == "recv-done" else None
        if op.opcode == "recv" and not is_host:  # Nothing has arrived until recv-done.
            shape = op.shape.elements[0]
            data = shape.nest(
                self._constant(op, s, bytes(s.nbytes)) if s.is_array else None
                for s in shape.leaves()
            )
        context = self._constant(op, Shape(U32), bytes(4))
        return operand if op.opcode == "send" else data, context, None

    def _area(self, op: Instruction, copies: int) -> PeerArea:
        groups = op.attr("replica_groups")
        key = (op.opcode, groups, op.shape)
        if key not in self._areas:
            offset = self.symmetric_bytes or thunks.ABORT_BYTES
            area = self._areas[key] = PeerArea(
                offset, aligned(4 * MAX_BLOCKS * len(groups[0])), aligned(op.shape.nbytes)
            )
            self.symmetric_bytes = offset + area.flag_bytes + copies * area.staging_bytes
        return self._areas[key]

    def _collective(self, op: Instruction, reads: list[Buffer], writes: list[Buffer]) -> None:
        options, groups = self.options, op.attr("replica_groups") or op.attr("source_target_pairs")
        peers, is_ragged = len(groups[0]) if groups else 0, op.opcode == "ragged-all-to-all"

        def over_peer_memory(copies: int, *kernels: Kernel) -> None:
            launches = (self._launch(op, [], [], Step(kernel)) for kernel in kernels)
            area = self._area(op, copies)
            self._add(thunks.PeerCollective(op, reads, writes, op.opcode, groups, area, *launches))

        suits_kernel = (
            is_ragged and 1 < peers <= ONE_SHOT_PEERS and all(x.shape.size for x in op.operands)
        )
        if op.attr("backend_config") == marks.ONE_SHOT:
            over_peer_memory(2, emit_one_shot_all_reduce(op.shape, op.attr("to_apply"), peers))
        elif suits_kernel and self.topology.peer_access and options.ragged != "nccl":
            shapes = op.operands[0].shape, op.shape, op.operands[2].shape
            barrier = [] if options.barrier == "nccl" else [emit_barrier(peers)]
            over_peer_memory(1, emit_one_shot_ragged(*shapes, peers), *barrier)
        else:
            thunk = Collective(op, reads, writes, op.opcode, groups or (), op.shape.type)
            if is_ragged:
                thunk.element = op.operands[2].shape.type
                thunk.row_bytes = op.shape.with_dims(op.shape.dims[1:]).nbytes
            thunk.reduction = op.attr("to_apply").root.opcode if op.called else ""
            thunk.asynchronous = op.attr("backend_config") == marks.ASYNC
            self._add(thunk)
            self._in_flight = thunk if thunk.asynchronous else None
