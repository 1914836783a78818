"""Instructions, computations and modules. All are immutable and compare by identity."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar

from .attributes import DEFAULTS
from .errors import InputError, Location
from .shapes import Shape
from .sharding import Kind, Sharding, read_sharding

_NOTHING: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Instruction:
    name: str
    opcode: str
    shape: Shape
    operands: tuple["Instruction", ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes, by their names in HLO text. A parameter has `number`; a constant has
    `value`."""
    location: Location | None = None

    def __post_init__(self) -> None:
        frozen = MappingProxyType(dict(self.attributes)) if self.attributes else _NOTHING
        object.__setattr__(self, "attributes", frozen)

    def attr(self, name: str) -> Any:
        """Return an attribute's value, or what HLO means by leaving it out."""
        return self.attributes[name] if name in self.attributes else DEFAULTS.get(name)

    @property
    def called(self) -> list["Computation"]:
        found: list[Computation] = []
        for value in self.attributes.values():
            if type(value) is Computation:
                found.append(value)
            elif type(value) is tuple and value and type(value[0]) is Computation:
                found.extend(value)
        return found

    @property
    def shardings(self) -> list[Sharding]:
        """A sharding for each leaf of the shape, or none.

        The attribute is a Sharding or its text.
        """
        given = self.attributes.get("sharding")
        if given is None:
            return []
        found = given if isinstance(given, Sharding) else read_sharding(given)
        each = list(found.elements) if found.kind is Kind.TUPLE else [found]
        return each * len(self.shape.leaves()) if len(each) == 1 else each

    @property
    def branches(self) -> tuple["Computation", ...]:
        """A conditional's computations in operand order, whichever way they were written."""
        if "true_computation" in self.attributes:
            return self.attr("true_computation"), self.attr("false_computation")
        return self.attr("branch_computations") or ()

    def __repr__(self) -> str:
        return f"%{self.name} = {self.shape} {self.opcode}"


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    name: str
    instructions: tuple[Instruction, ...]
    """Operands come before their users."""
    root: Instruction
    attributes: Mapping[str, Any] = field(default_factory=lambda: _NOTHING)
    location: Location | None = None

    @cached_property
    def parameters(self) -> tuple[Instruction, ...]:
        found = (i for i in self.instructions if i.opcode == "parameter")
        return tuple(sorted(found, key=lambda i: i.attr("number")))

    @cached_property
    def users(self) -> Mapping[Instruction, list[Instruction]]:
        users: dict[Instruction, list[Instruction]] = {i: [] for i in self.instructions}
        for instruction in self.instructions:
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return MappingProxyType(users)

    @cached_property
    def reachable(self) -> tuple["Computation", ...]:
        """Return this computation and all that it calls, callees first."""
        found: dict[Computation, None] = {}
        for instruction in self.instructions:
            for callee in instruction.called:
                if callee not in found:
                    found.update(dict.fromkeys(callee.reachable))
        return (*found, self)

    def walk(self) -> Iterator[Instruction]:
        """Yield every instruction of this computation and of those that it calls."""
        for computation in self.reachable:
            yield from computation.instructions

    def __repr__(self) -> str:
        return f"<computation {self.name}: {len(self.instructions)} instructions>"


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    name: str
    computations: tuple[Computation, ...]
    """Callees come before their callers."""
    entry: Computation
    attributes: Mapping[str, Any] = field(default_factory=lambda: _NOTHING)
    stack_frames: str = ""
    """The FileNames, FunctionNames, FileLocations and StackFrames tables, as written."""
    location: Location | None = None

    printer: ClassVar[Callable[["Module"], str]]
    """`text/printer.py` supplies this, so that the core need not import it."""

    @staticmethod
    def of(entry: Computation, name: str = "module", **attributes: Any) -> "Module":
        """Make a module of `entry` and whatever it calls."""
        return Module(name, entry.reachable, entry, MappingProxyType(attributes))

    def with_entry(self, entry: Computation, without: Iterable[str] = ()) -> "Module":
        kept = MappingProxyType({k: v for k, v in self.attributes.items() if k not in without})
        return Module(self.name, entry.reachable, entry, kept, self.stack_frames, self.location)

    def extract(self, name: str) -> "Module":
        """Return a module whose entry is the computation with this name."""
        for computation in self.computations:
            if computation.name == name.removeprefix("%"):
                return self.with_entry(computation, without=ENTRY_ATTRIBUTES)
        raise InputError(f"module {self.name} has no computation named {name}")

    @property
    def replica_count(self) -> int:
        return self.attributes.get("replica_count", 1)

    @property
    def num_partitions(self) -> int:
        return self.attributes.get("num_partitions", 1)

    @property
    def entry_shapes(self) -> tuple[tuple[Shape, ...], Shape]:
        """The shapes of the parameters and of the result, with the layouts that callers see."""
        declared = self.attributes.get("entry_computation_layout")
        return declared or (tuple(p.shape for p in self.entry.parameters), self.entry.root.shape)

    def __str__(self) -> str:
        return Module.printer(self)

    def __repr__(self) -> str:
        return f"<module {self.name}: {len(self.computations)} computations>"


ENTRY_ATTRIBUTES = (
    "entry_computation_layout",
    "input_output_alias",
    "buffer_donor",
    "is_scheduled",
    "allow_spmd_sharding_propagation_to_parameters",
    "allow_spmd_sharding_propagation_to_output",
)
"""Module attributes that describe one particular entry computation."""
