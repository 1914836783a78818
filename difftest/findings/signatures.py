"""What tells one fault from another."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from ...ir import Computation, InputError, Instruction, Module, Shape
from ...ir.devices import is_sharded
from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import PRED, S32, TYPES, ElementType
from ..backends import backend_names, get_backend
from ..backends.base import traits_of
from ..evidence.compare import LOST_NAN, SIGN_OF_ZERO
from ..process.crashes import STRAY_ACCESS, TYPE_NAME, Patterns, complaint, manner_of_death
from ..transform.shardings import is_annotation

_WIRING = frozenset(
    "parameter constant tuple get-tuple-element call fusion async-start async-done".split()
)
_REPAIRS = frozenset("broadcast reshape copy convert iota".split())
"""These often stay in a reduced module only to give another op its operand."""
_SIZING = frozenset("set-dimension-size dynamic-reshape get-dimension-size".split())
"""And these to give it a dynamic one, or to show its size."""
_SLICING = ("dynamic-slice", "dynamic-update-slice")
_EXPANDED = {"gather": _SLICING[:1], "scatter": _SLICING}
_VARIADIC = ("reduce", "reduce-window", "scatter")
_EXTREMES = ("maximum", "minimum")
_SELF_DESCRIBING = ("crash", "unsupported")
FOLDED = "of constants"
_LARGE = 128
_EDGE_WORDS = {"odd type": "", "unsigned index": "", "constant": "constant operand"}
"""In a title, where the types are named already."""
_MOST_NAMED = 5


class Symptoms(Protocol):
    """Of a verdict or a finding."""

    @property
    def wrong_op(self) -> str | None: ...

    @property
    def diagnostic(self) -> str: ...

    @property
    def signal(self) -> str: ...

    @property
    def nature(self) -> str | None: ...


@cache
def _crash_patterns(backend: str) -> Patterns:
    """Reading a finding must not import what it names, and it may outlive its backend."""
    try:
        return traits_of(get_backend(backend)).crash_patterns if backend in backend_names() else ()
    except InputError:
        return ()


def complaint_in(backend: str, failure: str, diagnostic: str) -> str:
    return complaint(diagnostic, _crash_patterns(backend)) if failure in _SELF_DESCRIBING else ""


def _working(computation: Computation) -> Iterator[Instruction]:
    """Its ops and those of its loops, branches and calls, but not of reducers and comparators."""
    for op in computation.instructions:
        if op.opcode not in _WIRING and not is_annotation(op):
            yield op
        if RULES[op.opcode].family == "control":
            for callee in op.called:
                yield from _working(callee)


def essential_ops(module: Module) -> list[Instruction]:
    ops = list(_working(module.entry))
    ops = [op for op in ops if op.opcode not in _SIZING] or ops
    return [op for op in ops if op.opcode not in _REPAIRS] or ops or [module.entry.root]


def is_known_at_compile_time(op: Instruction) -> bool:
    return op.opcode in ("constant", "iota") or (
        op.opcode in _REPAIRS and all(map(is_known_at_compile_time, op.operands))
    )


def working_type(op: Instruction) -> ElementType:
    """That of the data, not of a predicate or an index."""
    arrays = (leaf.type for x in (*op.operands, op) for leaf in x.shape.leaves() if leaf.is_array)
    return min(arrays, key=lambda element: element is PRED, default=PRED)


def kind_of(element: ElementType) -> str:
    return "integer" if element.is_integer else element.kind


def _indices(op: Instruction) -> Sequence[Instruction]:
    if op.opcode in _SLICING:
        return op.operands[1 + _SLICING.index(op.opcode) :]
    return [op.operands[len(op.operands) // 2]] if op.opcode in _EXPANDED else []


def _arrays(op: Instruction) -> list[Shape]:
    return [leaf for x in (op, *op.operands) for leaf in x.shape.leaves() if leaf.is_array]


def _rarity(element: ElementType) -> str:
    if element.is_float:
        return element.name * (element.bits < 16)
    return (
        "complex" if element.is_complex else "sub-byte" * (element.is_integer and element.bits < 8)
    )


def _edge_cases(op: Instruction) -> Iterator[str]:
    """The reducer tries to take these away, so one that is left is part of the fault."""
    leaves = _arrays(op)
    window, padding = op.attr("window"), op.attr("padding")
    edges = [(w.low, w.high) for w in window] + [dim[:2] for dim in padding]
    present = {
        "odd type": any(
            leaf.type is not PRED and (leaf.type.bits < 32 or leaf.type.kind == "unsigned")
            for leaf in leaves
        ),
        "unsigned index": any(x.shape.type.kind == "unsigned" for x in _indices(op)),
        "empty": any(not leaf.size for leaf in leaves),
        "large": any(leaf.size > _LARGE for leaf in leaves),
        "dynamic": any(leaf.is_dynamic for leaf in leaves),
        "constant": any(x.shape.dims and is_known_at_compile_time(x) for x in op.operands),
        "cropped": any(min(edge) < 0 for edge in edges),
        "dilated": any(w.base_dilation * w.window_dilation > 1 for w in window)
        or any(dim[2] for dim in padding),
        "reversed": any(w.reversed for w in window),
        "algorithm": op.opcode == "dot" and "algorithm" in op.attributes,
        "variadic": op.opcode in _VARIADIC and len(op.shape.elements) > 1,
        re.sub(r"\W", "", op.attr("custom_call_target") or ""): op.opcode == "custom-call",
        "grouped": op.attr("feature_group_count") * op.attr("batch_group_count") > 1,
    }
    return (name for name, is_present in present.items() if is_present)


def _rare_arithmetic(ops: Sequence[Instruction]) -> tuple[str, bool] | None:
    """For one op within a type of a byte or less: that type, and whether the op is folded."""
    (op, *others), element = ops, working_type(ops[0])
    is_rare = element is not PRED and element.bits < (16 if element.is_float else 8)
    if others or not is_rare or op.opcode not in UNARY_KINDS | BINARY_KINDS:
        return None
    return element.name, all(map(is_known_at_compile_time, op.operands))


def _conversion(op: Instruction) -> tuple[str, str]:
    """Rare types each have code of their own. Among the others, the kind of number decides."""
    pair = op.operands[0].shape.type, op.shape.type
    old, new = (t.name if t.bits < (32 if t.is_float else 8) else kind_of(t) for t in pair)
    return old, new


def _types_of(ops: Sequence[Instruction]) -> str:
    names = []
    for op in ops:
        old, new = working_type(op), op.shape.type
        is_changed = op.shape.is_array and new is not old and op.opcode != "compare"
        old = op.operands[0].shape.type if op.opcode == "convert" else old
        names.append(f"{old} to {new}" if is_changed or op.opcode == "convert" else old.name)
    return ", ".join(dict.fromkeys(names))


def _particulars(op: Instruction) -> Iterator[str]:
    """What a person would say of it beyond its opcode."""
    if RULES[op.opcode].family != "control" and op.called and op.opcode != "sort":
        root = op.called[-1].root
        if root.opcode not in ("parameter", "tuple"):
            yield f"by {root.opcode}"
    yield from (f"{x.shape.type} index" for x in _indices(op) if x.shape.type is not S32)
    if op.operands and all(map(is_known_at_compile_time, op.operands)):
        yield FOLDED


def _stands_for(opcode: str, passes: Collection[str]) -> Sequence[str]:
    """An op that goes wrong only once it is expanded, and then in another pass, stands for what
    it is expanded to."""
    is_expanded = len(passes) > 1 and f"{opcode}_expander" in passes
    return _EXPANDED.get(opcode, [opcode]) if is_expanded else [opcode]


def _culprit(module: Module, wrong_op: str | None) -> Instruction | None:
    """The first op that is wrong on its actual inputs, unless it only holds others."""
    for op in module.entry.walk():
        if repr(op) == wrong_op and not is_annotation(op):
            return op if op.opcode == "constant" or RULES[op.opcode].family != "control" else None
    return None


def _leading_to(culprit: Instruction) -> list[Instruction]:
    found = [culprit]
    for op in found:
        found += [x for x in dict.fromkeys(op.operands) if x not in found]
    return found


def _without_witness(ops: list[Instruction]) -> list[Instruction]:
    """A wrong dynamic size shows only in some later op that gives a static result."""

    def is_dynamic(op: Instruction) -> bool:
        return any(leaf.is_dynamic for leaf in op.shape.leaves())

    witnesses = [op for op in ops if any(map(is_dynamic, op.operands)) and not is_dynamic(op)]
    shown = (x for op in witnesses for x in op.operands if is_dynamic(x))
    makers = [x for x in shown if x in ops or x.opcode in ("dynamic-reshape", *_REPAIRS)]
    if not makers:
        return ops
    return list(dict.fromkeys([*(op for op in ops if op not in witnesses), *makers]))


@dataclass(frozen=True)
class Signature:
    backend: str
    failure: str
    complaint: str
    death: str
    """How the process ended, if it did."""
    all_opcodes: Counter[str]
    opcodes: Counter[str]
    """Those that may be at fault."""
    kinds: frozenset[str]
    edge_cases: frozenset[str]
    passes: frozenset[str] | None
    """None if they have not been tried."""
    rare_arithmetic: tuple[str, bool] | None
    rare_types: frozenset[str]
    """Complex types count as one, and so do integers of less than a byte."""
    conversions: frozenset[tuple[str, str]]
    """Of all the module's converts, essential or not."""
    takes_extremes: bool
    """By an op of its own or by its reducer."""
    nature: str | None
    details: tuple[str, ...]
    """For a title: its types, and whatever else is particular to it."""

    @staticmethod
    def of(
        module: Module,
        backend: str,
        failure: str,
        shown: Symptoms,
        passes: Collection[str] | None = None,
        also_fails_as: Iterable[str] = (),
    ) -> "Signature":
        ops = essential_ops(module)
        if culprit := _culprit(module, shown.wrong_op):
            ops = [op for op in _leading_to(culprit) if op in ops or op is culprit]
        all_ops, ops = ops, _without_witness(ops)
        types = [*map(working_type, ops), *(TYPES[name] for name in also_fails_as)]
        types += [op.shape.type for op in ops if op.opcode == "bitcast-convert"]
        blamed = None if passes is None else frozenset(re.sub(TYPE_NAME, "TYPE", p) for p in passes)
        edge_cases = frozenset(case for op in ops for case in _edge_cases(op))
        edge_cases |= {"sharded"} if is_sharded(module) else set()
        details = [_types_of(ops), shown.nature or ""]
        details += dict.fromkeys(x for op in ops for x in _particulars(op))
        unsaid = edge_cases - {"constant"} if FOLDED in details else edge_cases
        details += [_EDGE_WORDS.get(case, case) for case in sorted(unsaid)]
        return Signature(
            backend,
            failure,
            complaint_in(backend, failure, shown.diagnostic),
            manner_of_death(shown.signal, shown.diagnostic) if failure == "crash" else "",
            Counter(name for op in all_ops for name in _stands_for(op.opcode, blamed or ())),
            Counter(name for op in ops for name in _stands_for(op.opcode, blamed or ())),
            frozenset(map(kind_of, types)),
            edge_cases,
            blamed,
            _rare_arithmetic(ops),
            frozenset(filter(None, (_rarity(x.type) for op in ops for x in _arrays(op)))),
            frozenset(_conversion(op) for op in module.entry.walk() if op.opcode == "convert"),
            any(x.opcode in _EXTREMES for op in ops for x in (op, *(c.root for c in op.called))),
            shown.nature,
            tuple(filter(None, details)),
        )

    @property
    def short_title(self) -> str:
        return f"{self.failure}: {self.complaint or ' '.join(sorted(self.all_opcodes))}"

    @property
    def title(self) -> str:
        """The short one, and in brackets what tells it from others that have those ops."""
        opcodes = sorted(self.opcodes)
        if self.complaint:
            parts = [" ".join(opcodes), self.details[0]] if len(opcodes) <= _MOST_NAMED else []
        else:
            repeated = [f"{n}× {opcode}" for opcode in opcodes if (n := self.opcodes[opcode]) > 1]
            death = "bad memory access" if self.death == STRAY_ACCESS else self.death
            unnamed = [f"after {opcode}" for opcode in opcodes if opcode not in self.all_opcodes]
            parts = [*[*self.details, *unnamed, *repeated][:_MOST_NAMED], death]
            parts.append(f"in {' and '.join(sorted(self.passes)[:2])}" if self.passes else "")
        said = "; ".join(filter(None, parts))
        return f"{self.short_title} ({said})" if said else self.short_title

    @property
    def generality(self) -> tuple[float, int]:
        """Less is more general."""
        ops = self.opcodes.total() - self.opcodes["convert"] / 2  # Any module may have one.
        return (0, 0) if self.complaint else (ops, len(self.edge_cases))

    @property
    def _families(self) -> set[str]:
        return {RULES[opcode].family for opcode in self.opcodes}

    @property
    def _symptom(self) -> str:
        """An index out of range gives a wrong value or a dead process, as luck has it."""
        may_be_an_index = self.failure in ("wrong result", "bounds") or self.death == STRAY_ACCESS
        if may_be_an_index and self._families == {"indexing"}:
            return "bad index"
        return self.death or self.failure

    @property
    def lost_between_devices(self) -> str | None:
        """A sum with zeros moves data but for the sign of a zero, whatever op needed it moved.
        And every maximum over devices comes to one kernel."""
        if "sharded" not in self.edge_cases and "collective" not in self._families:
            return ""
        return "" if self.nature == LOST_NAN and not self.takes_extremes else self.nature

    def _has_ops_of(self, other: "Signature") -> bool:
        # No one elementwise op kills a process: that takes the code which they share.
        is_shared = self.death and _REPAIRS.isdisjoint(self.opcodes | other.opcodes)
        has_one = "elementwise" in self._families and self.opcodes.total() <= 2
        is_alike = has_one or self._families == {"elementwise"}
        if is_shared and is_alike and other._families == {"elementwise"}:
            return True
        # Both turn their starts into an offset with the same code.
        is_pair = self.opcodes | other.opcodes == Counter(_SLICING)
        if is_pair and "odd type" in self.edge_cases & other.edge_cases:
            return True
        return all(self.opcodes[opcode] >= min(n, 2) for opcode, n in other.opcodes.items())

    def _has_other_passes(self, other: "Signature") -> bool:
        if self.passes is None or other.passes is None or self.passes == other.passes:
            return False
        if self.passes and other.passes:
            return self.passes.isdisjoint(other.passes)
        # Two passes may each make the same mistake, so that neither is blamed.
        return self.edge_cases != other.edge_cases

    def shares_a_pass(self, other: "Signature") -> bool:
        return bool(self.passes and other.passes and self.passes & other.passes)

    def _shares_a_narrow_pass(self, other: "Signature") -> bool:
        """A simplifier may have many faults, but a pass with one job seldom has two."""
        passes = (self.passes or frozenset()) & (other.passes or frozenset())
        words = {word for name in passes for word in re.split("[-_]", name)}
        if words & self.opcodes.keys() & other.opcodes.keys():
            return True
        is_alike = (self.edge_cases & other.edge_cases) - {"constant", "odd type"}
        families = self._families | other._families
        is_one_job = len(families) == 1 and "elementwise" not in families
        is_one_job |= self.takes_extremes and other.takes_extremes
        return bool(passes and is_alike) and is_one_job

    def explains(self, other: "Signature") -> bool:
        """Whether the other, which may have more to it, is taken for the same fault."""
        if self.backend != other.backend:
            return False
        if self.complaint or other.complaint:
            return (self.failure, self.complaint) == (other.failure, other.complaint)
        if self.nature == SIGN_OF_ZERO and other.nature not in (SIGN_OF_ZERO, None):
            return False
        if self.lost_between_devices and self.lost_between_devices == other.lost_between_devices:
            return True
        if self._symptom != other._symptom or "sharded" in self.edge_cases ^ other.edge_cases:
            return False
        if set(self.opcodes) == {"convert"} and self.conversions:
            # It is there as often to serve another op as for its own sake.
            is_same = self.conversions <= other.conversions and not self._has_other_passes(other)
            is_same &= bool(self.death) or "convert" in other.opcodes
            if is_same or not (self.rare_types and other.rare_types):
                return is_same
        # Such types have no arithmetic of their own, so the fault is in the way there or back.
        if self.rare_arithmetic and self.rare_arithmetic == other.rare_arithmetic:
            return not self._has_other_passes(other)
        return self._shares_a_narrow_pass(other) or (
            other._has_ops_of(self)
            and not self.kinds.isdisjoint(other.kinds)
            and not (self.edge_cases and self.edge_cases.isdisjoint(other.edge_cases))
            and not self._has_other_passes(other)
        )
