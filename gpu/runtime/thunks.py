"""A compiled program's steps, as plain data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...ir import Instruction
from ...ir.types import ElementType
from ..codegen.kernel import Kernel
from ..custom_calls import Extent


@dataclass(eq=False)
class Buffer:
    """One array's storage. Buffer assignment sets `home` and `offset`."""

    name: str
    size: int
    kind: Literal["temporary", "argument", "constant", "result"] = "temporary"
    home: "Buffer | None" = None
    """The buffer whose memory this one shares, if not its own."""
    offset: int = 0
    """A temporary's place in the arena, or a constant's among the constants."""

    @property
    def storage(self) -> "Buffer":
        buffer = self
        while buffer.home:
            buffer = buffer.home
        return buffer

    def __str__(self) -> str:
        own = self.storage
        return (
            f"{own.kind}+{own.offset}:{own.size}"
            if own.kind in ("temporary", "constant")
            else own.name
        )


@dataclass(eq=False)
class Thunk:
    """A buffer that is updated in place is among both `reads` and `writes`."""

    op: Instruction
    reads: list[Buffer]
    writes: list[Buffer]

    @property
    def bodies(self) -> Sequence[list["Thunk"]]:
        return ()

    @property
    def detail(self) -> str:
        return ""


@dataclass(eq=False)
class Copy(Thunk):
    pass


@dataclass(eq=False)
class Launch(Thunk):
    kernel: Kernel
    arguments: list[Buffer]
    integers: tuple[int, ...] = ()
    overwritable: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    """Each input with an output that may take its place."""
    name: str = ""
    operands: Sequence[Buffer | None] | None = None
    """On a fusion's first launch: where each operand is then, or None if nothing reads it."""
    results: Sequence[Buffer] | None = None
    """On a fusion's last launch."""

    @property
    def detail(self) -> str:
        return f"{self.name}<<<{self.kernel.blocks}, {self.kernel.threads}>>>"


def mark_values(
    launches: Sequence[Launch],
    inputs: Sequence[Buffer],
    copied_to: dict[Buffer, Buffer],
    outputs: Sequence[Buffer],
) -> None:
    """Note on one fusion's launches where an observer finds its operands and its results."""
    if launches:
        read = {buffer for launch in launches for buffer in launch.reads}
        launches[0].operands = [b if b in read else copied_to.get(b) for b in inputs]
        launches[-1].results = outputs


@dataclass(eq=False)
class CustomLaunch(Thunk):
    source: str
    name: str
    grid: Extent
    block: Extent

    @property
    def detail(self) -> str:
        return f"{self.name}<<<{self.grid}, {self.block}>>>"


@dataclass(eq=False)
class Loop(Thunk):
    """Reads the predicate after `condition`, unless its trips are counted."""

    condition: list[Thunk]
    body: list[Thunk]
    trips: int | None

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return self.condition, self.body

    @property
    def detail(self) -> str:
        return "" if self.trips is None else f"{self.trips} trips"


@dataclass(eq=False)
class Branch(Thunk):
    branches: list[list[Thunk]]

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return self.branches


@dataclass(eq=False)
class HostTransfer(Thunk):
    """An infeed or an outfeed, or a value that only the host knows, such as the device's number."""


@dataclass(eq=False)
class Collective(Thunk):
    """Calls a communicator."""

    element: ElementType
    asynchronous: bool = False

    @property
    def detail(self) -> str:
        return f"{self.op.opcode}{' on the side stream' * self.asynchronous}"


@dataclass(eq=False)
class Await(Thunk):
    """Waits for the side stream. It reads that collective's buffers, to keep them until now."""


@dataclass(eq=False)
class Transfer(Thunk):
    """One of send, recv, send-done and recv-done, between devices."""

    pairs: tuple[tuple[int, ...], ...] = ()

    @property
    def detail(self) -> str:
        return self.op.opcode


@dataclass(eq=False)
class PeerArea:
    """A part of the symmetric allocation: flags, then staging. Matching collectives share one."""

    offset: int
    flag_bytes: int
    staging_bytes: int


@dataclass(eq=False)
class PeerCollective(Thunk):
    """Runs kernels over peer memory. A ragged-all-to-all without a `barrier` uses NCCL's."""

    area: PeerArea
    kernel: Kernel
    barrier: Kernel | None = None

    @property
    def detail(self) -> str:
        return self.kernel.emitter


def walk(thunks: Sequence[Thunk]) -> Iterator[Thunk]:
    for thunk in thunks:
        yield thunk
        for body in thunk.bodies:
            yield from walk(body)


def listing(thunks: Sequence[Thunk], indent: str = "") -> Iterator[str]:
    for thunk in thunks:
        reads, writes = (", ".join(map(str, buffers)) for buffers in (thunk.reads, thunk.writes))
        yield " ".join(
            filter(
                None,
                [
                    f"{indent}{type(thunk).__name__}",
                    thunk.detail,
                    f"%{thunk.op.name}",
                    f"({reads}) -> ({writes})",
                ],
            )
        )
        for number, body in enumerate(thunk.bodies):
            label = ("condition", "body")[number] if isinstance(thunk, Loop) else f"branch {number}"
            yield f"{indent}  {label}:"
            yield from listing(body, indent + "    ")
