"""An executable's steps, as plain data that any compiler can fill."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...ir import Instruction, Shape
from ...ir.types import ElementType
from ..devices.base import Dim3, TiledTensor

Groups = tuple[tuple[int, ...], ...]
"""Groups of device numbers."""


@dataclass(eq=False)
class Buffer:
    """Some bytes of a device's memory."""

    name: str
    size: int
    kind: Literal["temporary", "argument", "constant", "result"] = "temporary"
    home: "Buffer | None" = None
    """The buffer that this one lies in, if it has no memory of its own."""
    offset: int = 0
    """The offset in the buffer's home. If it has no home, a temporary's offset is in the arena,
    and a constant's is among the constants."""

    @property
    def storage(self) -> "Buffer":
        buffer = self
        while buffer.home:
            buffer = buffer.home
        return buffer

    def __str__(self) -> str:
        own = self.storage
        is_placed = own.kind in ("temporary", "constant")
        return f"{own.kind}+{own.offset}:{own.size}" if is_placed else own.name


@dataclass(eq=False)
class Thunk:
    """A buffer that is updated in place, or only in part, is among both `reads` and `writes`."""

    op: Instruction
    """The instruction that errors, profiles and observers name. It does not affect what the
    thunk does."""
    reads: list[Buffer]
    writes: list[Buffer]

    @property
    def bodies(self) -> Sequence[list["Thunk"]]:
        return ()


class Copy(Thunk):
    pass


@dataclass(eq=False)
class KernelLaunch(Thunk):
    name: str
    grid: Dim3
    block: Dim3
    arguments: Sequence[Buffer | np.generic | tuple[Buffer, ...] | TiledTensor[Buffer]] = ()
    """Each is a pointer, a value of its own NumPy type, a table of pointers, or a tensor map."""
    shared_bytes: int = 0
    binary: str = ""
    """The kernel's key among the executable's binaries, if that is not its name."""
    operands: Sequence[Buffer | None] | None = None
    """On a fusion's first launch, each operand's buffer, or None if nothing reads that operand."""
    results: Sequence[Buffer] | None = None
    """On a fusion's last launch, the buffers of its results."""


@dataclass(eq=False)
class Loop(Thunk):
    """Reads its predicate after `condition`, unless its trips are counted."""

    condition: list[Thunk]
    body: list[Thunk]
    trips: int | None

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return self.condition, self.body


@dataclass(eq=False)
class Branch(Thunk):
    """Reads a predicate, which takes the first branch if true, or an s32."""

    branches: list[list[Thunk]]

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return self.branches


@dataclass(eq=False)
class Infeed(Thunk):
    shape: Shape


@dataclass(eq=False)
class Outfeed(Thunk):
    shape: Shape


@dataclass(eq=False)
class HostCall(Thunk):
    function: Callable[..., Sequence[NDArray[Any]]]
    """Takes the bytes of each buffer that is read, and gives an array for each that is written."""
    is_partial: bool = False
    """It takes masked arrays, in which the bytes that hold nothing are masked and no error."""


@dataclass(eq=False)
class Window:
    """A part of a buffer that moves with the trips of a loop, and is clamped to stay inside."""

    view: Buffer
    """Stands for that part, and has no home."""
    whole: Buffer
    loop: int | None
    """0 is the innermost loop that is running."""
    start: int
    stride: int = 0
    table: Sequence[int] = ()
    """If there is one, it gives the start at each trip."""


@dataclass(eq=False)
class Sliced(Thunk):
    windows: Sequence[Window]
    body: list[Thunk]

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return (self.body,)


@dataclass(eq=False)
class Background(Thunk):
    """Runs on the side stream, until an `Await`."""

    body: list[Thunk]

    @property
    def bodies(self) -> Sequence[list[Thunk]]:
        return (self.body,)


@dataclass(eq=False)
class DeviceId(Thunk):
    """Writes a u32: this device's entry of `ids`, or else its number."""

    ids: Sequence[int] | None = None


@dataclass(eq=False)
class RngUpdate(Thunk):
    """Writes the device's 128-bit counter, and advances it."""

    delta: int


@dataclass(eq=False)
class Collective(Thunk):
    """Calls a communicator, which gathers, scatters and splits by runs of bytes."""

    kind: str
    """The collective's opcode in HLO."""
    groups: Groups
    """For a collective-permute, the pairs of sender and receiver."""
    element: ElementType
    """The type of the data or, for a ragged-all-to-all, of the offsets and sizes."""
    reduction: str = ""
    """`add`, `multiply`, `maximum` or `minimum`."""
    row_bytes: int = 0
    """The bytes in a row of a ragged-all-to-all."""
    asynchronous: bool = False


class Await(Thunk):
    """Waits for the side stream. It reads that collective's buffers, to keep them until now."""


@dataclass(eq=False)
class Transfer(Thunk):
    kind: str
    """`send`, `recv`, `send-done` or `recv-done`."""
    channel: int
    pairs: Groups = ()
    sizes: Sequence[int] = ()
    """The sizes of the arrays that a `recv` expects."""


ABORT_BYTES = 256
"""The symmetric allocation starts with the word that tells spinning kernels to give up."""


@dataclass(eq=False)
class PeerArea:
    """A part of the symmetric allocation: flags, then staging. Matching collectives share one."""

    offset: int
    flag_bytes: int
    staging_bytes: int


@dataclass(eq=False)
class PeerCollective(Thunk):
    """Runs kernels over peer memory, with arguments that each device works out.

    A ragged-all-to-all without a `barrier` uses NCCL's.
    """

    kind: str
    groups: Groups
    area: PeerArea
    kernel: KernelLaunch
    barrier: KernelLaunch | None = None


@dataclass(eq=False)
class PeerLaunch(Thunk):
    """A kernel that each device of a group launches, with arguments in any order."""

    groups: Groups
    kernel: KernelLaunch
    arguments: Sequence[Buffer | range | Literal["rank", "count"]]
    """A range is of the symmetric allocation, and is passed as a table of each peer's pointer."""
    increment: int = 1
    """`count` rises by this before each launch."""


def walk(thunks: Sequence[Thunk]) -> Iterator[Thunk]:
    for thunk in thunks:
        yield thunk
        for body in thunk.bodies:
            yield from walk(body)


def _detail(thunk: Thunk) -> str:
    match thunk:
        case KernelLaunch():
            return f" {thunk.name}<<<{thunk.grid}, {thunk.block}>>>"
        case Loop(trips=int(trips)):
            return f" {trips} trips"
        case Collective(asynchronous=True):
            return f" {thunk.kind} on the side stream"
        case Collective() | Transfer() | PeerCollective():
            return f" {thunk.kind}"
    return ""


def listing(thunks: Sequence[Thunk], indent: str = "") -> Iterator[str]:
    for thunk in thunks:
        reads, writes = (", ".join(map(str, buffers)) for buffers in (thunk.reads, thunk.writes))
        what = f"{type(thunk).__name__}{_detail(thunk)}"
        yield f"{indent}{what} %{thunk.op.name} ({reads}) -> ({writes})"
        for number, body in enumerate(thunk.bodies):
            labels = ("condition", "body") if isinstance(thunk, Loop) else ("body",)
            label = f"branch {number}" if isinstance(thunk, Branch) else labels[number]
            yield f"{indent}  {label}:"
            yield from listing(body, indent + "    ")
