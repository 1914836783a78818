"""Decides whether two failures are one fault.

A reduced failure is described by its symptom, by the passes whose removal cures it, and by a set
of facts: its ops, its kind of number, and whatever unusual the reducer could not remove. One
failure explains another if they have the same symptom and cure, and the other has all its facts.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from ...ir import InputError, Instruction, Module
from ...ir.devices import is_sharded
from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import PRED, TYPES, ElementType
from ..backends import backend_names, get_backend
from ..backends.base import traits_of
from ..evidence.compare import LOST_NAN, SIGN_OF_ZERO
from ..process import crashes
from . import suspects, titles
from .suspects import kind_of, working_type

_INCIDENTAL = frozenset({"large", "constant", "odd type", "dilated", "reversed"})
"""Edge cases that a reduction often leaves although the fault does not need them."""


class Symptoms(Protocol):
    """The fields that a verdict and a finding have in common."""

    @property
    def device(self) -> str: ...
    @property
    def wrong_op(self) -> str | None: ...
    @property
    def diagnostic(self) -> str: ...
    @property
    def signal(self) -> str: ...
    @property
    def nature(self) -> str | None: ...


@cache
def _crash_patterns(backend: str) -> crashes.Patterns:
    """Reading a finding must not import what it names, and a finding may outlive its backend."""
    try:
        return traits_of(get_backend(backend)).crash_patterns if backend in backend_names() else ()
    except InputError:
        return ()


def complaint_in(backend: str, failure: str, diagnostic: str) -> str:
    """Returns the stated cause of a crash or refusal, without names, shapes and numbers."""
    is_stated = failure in ("crash", "unsupported")
    return crashes.complaint(diagnostic, _crash_patterns(backend)) if is_stated else ""


def _is_tiny(element: ElementType) -> bool:
    """Compilers have no arithmetic for these types, and convert to a wider one and back."""
    return element is not PRED and element.bits < (16 if element.is_float else 8)


def _takes_extremes(op: Instruction) -> bool:
    return any(x.opcode in ("maximum", "minimum") for x in (op, *(c.root for c in op.called)))


def _conversion(op: Instruction) -> str:
    pair = op.operands[0].shape.type, op.shape.type
    return " to ".join(t.name if t.bits < (32 if t.is_float else 8) else kind_of(t) for t in pair)


def _code_path(op: Instruction, has_died: bool, has_cure: bool) -> str:
    """Names the code of a compiler that handles the op. Several opcodes may share one."""
    indices = [x.shape.type for x in suspects.index_operands(op)]
    if any(index.kind == "unsigned" for index in indices):
        return "an unsigned index"
    if any(index.bits < 32 for index in indices):
        return "a narrow index"
    if op.opcode == "convert":
        is_tiny = any(_is_tiny(x.type) for x in suspects.arrays_of(op))
        return "a tiny type's conversion" if is_tiny else _conversion(op)
    if op.opcode in UNARY_KINDS | BINARY_KINDS and _is_tiny(working_type(op)):
        return f"arithmetic in {working_type(op)}"
    if has_died and RULES[op.opcode].family == "elementwise":
        return "elementwise code"
    return "a maximum or minimum" if has_cure and _takes_extremes(op) else op.opcode


def _details(module: Module, ops: Collection[Instruction]) -> set[str]:
    """Returns the facts that are too fine to group by, but that tell a new fault from an old."""
    found = {_conversion(op) for op in module.entry.walk() if op.opcode == "convert"}
    found |= {x.type.name for op in ops for x in suspects.arrays_of(op) if _is_tiny(x.type)}
    return found | {"takes extremes" for op in ops if _takes_extremes(op)}


@dataclass(frozen=True)
class Signature:
    backend: str
    device: str
    symptom: str
    """How it fails: its complaint, the signal that killed it, or just the kind of failure."""
    complaint: str
    passes: frozenset[str] | None
    """Turning off any one of these cures it. It is None if that was not tried."""
    facts: frozenset[str]
    """Everything that is true of the failure. The next four are subsets."""
    needs: frozenset[str]
    """What any failure of this fault has."""
    core: frozenset[str]
    """The part of that which suffices when the same pass cures both: the culprit, mainly."""
    marks: frozenset[str]
    """What a failure must have as well, to be muted or called known on account of this one."""
    lines: frozenset[str]
    """The places in the compiler's source that its complaint names."""
    short_title: str
    title: str

    def explains(self, other: "Signature", strictly: bool = False) -> bool:
        """Says whether the other failure, which may have more to it, is taken for this fault.

        A loose match only groups two findings. Whatever would hide one must match `strictly`.
        """
        if (self.backend, self.symptom) != (other.backend, other.symptom):
            return False
        wanted = self.needs
        if self.passes and other.passes:
            if self.passes.isdisjoint(other.passes):
                return False
            wanted = self.core
        # Where two passes make the same mistake, neither cures it. So a cure on one side only does
        # not tell two failures apart, provided that nothing else differs.
        is_one_sided = frozenset() in (self.passes, other.passes) and (self.passes or other.passes)
        if is_one_sided and not other.needs <= self.facts:
            return False
        if strictly or (self.device and self.device == other.device):
            wanted |= self.lines  # Line numbers move from one version to the next.
        if strictly and not (self.marks <= other.facts and other.core <= self.facts):
            return False
        return wanted <= other.facts

    @staticmethod
    def of(
        module: Module,
        backend: str,
        failure: str,
        shown: Symptoms,
        passes: Collection[str] | None = None,
        also_fails_as: Iterable[str] = (),
        complaint: str = "",
    ) -> "Signature":
        """`complaint` stands in for a diagnostic that was not kept."""
        complaint = complaint or complaint_in(backend, failure, shown.diagnostic)
        lines = crashes.source_lines(shown.diagnostic, complaint)
        death = crashes.manner_of_death(shown.signal, shown.diagnostic) * (failure == "crash")
        cures = frozenset(re.sub(crashes.TYPE_NAME, "TYPE", name) for name in passes or ())

        named = suspects.suspect_ops(module, shown.wrong_op)
        ops = suspects.without_witness(named)
        outer = [op for op in ops if op in module.entry.users] or ops
        culprit = next((op for op in ops if repr(op) == shown.wrong_op), outer[-1])
        edge_cases = {case for op in ops for case in suspects.edge_cases_of(op)}
        edge_cases |= {"sharded"} if is_sharded(module) else set()
        conditions = edge_cases | ({SIGN_OF_ZERO} & {shown.nature})
        if culprit.operands and all(map(suspects.is_known_at_compile_time, culprit.operands)):
            conditions.add("constant")
        kinds = {kind_of(x) for x in (working_type(culprit), *(TYPES[n] for n in also_fails_as))}
        only_kind = kinds if len(kinds) == 1 else set()

        def paths(*chosen: Instruction) -> set[str]:
            return {_code_path(op, bool(death), bool(cures)) for op in chosen}

        needs = paths(*ops) | conditions | only_kind
        core = paths(culprit) | (conditions - _INCIDENTAL)
        # A pass matches a pattern of elementwise ops, whatever their type.
        is_pattern = RULES[culprit.opcode].family == "elementwise"
        core |= (
            (paths(*ops) | {f"ends in {x}" for x in paths(culprit)}) if is_pattern else only_kind
        )
        marks = {op.opcode for op in outer} | _details(module, ops) | only_kind
        places = {f"{file}:{line}" for file, line in lines.items()}
        # A death has no culprit, so it may be due to a convert that seems only to serve an op.
        present = [*ops, *(x for x in module.entry.walk() if death and x.opcode == "convert")]
        facts = needs | core | marks | places | kinds | paths(*present)
        for op in present:
            facts |= {op.opcode, kind_of(working_type(op)), _code_path(op, False, True)}
        facts |= {SIGN_OF_ZERO} if shown.nature is None else set()  # An old record does not say.

        symptom = _symptom(failure, death, shown.nature, ops, "sharded" in edge_cases)
        if complaint:
            symptom, marks = f"{failure}: {complaint}", {op.opcode for op in outer}
        if complaint or symptom.endswith("between devices"):
            needs, core, cures = set(), set(), frozenset()  # The symptom says it all.

        opcodes = sorted({op.opcode for op in named})
        said = complaint or " ".join(opcodes)
        for file, line in lines.items():
            said = said.replace(f"{file}:N", f"{file}:{line}", 1)
        brackets = (
            titles.where_it_complained(ops)
            if complaint
            else titles.circumstances(ops, opcodes, edge_cases, shown.nature, death, cures)
        )
        return Signature(
            backend,
            shown.device,
            symptom,
            complaint,
            None if passes is None else cures,
            *map(frozenset, (facts, needs, core, marks, places)),
            short_title=f"{failure}: {said}",
            title=f"{failure}: {said}" + (f" ({brackets})" if brackets else ""),
        )


def _symptom(
    failure: str, death: str, nature: str | None, ops: Collection[Instruction], is_sharded: bool
) -> str:
    families = {RULES[op.opcode].family for op in ops}
    # Data moves between devices by a sum with zeros, and every maximum comes to one kernel.
    is_lost = nature == SIGN_OF_ZERO or (nature == LOST_NAN and any(map(_takes_extremes, ops)))
    if is_lost and (is_sharded or "collective" in families):
        return f"{nature} between devices"
    is_stray = failure in ("wrong result", "bounds") or death == crashes.STRAY_ACCESS
    # An index out of range gives a wrong value or a dead process, as luck has it.
    symptom = "bad index" if is_stray and families == {"indexing"} else death or failure
    return f"{symptom} when sharded" if is_sharded else symptom
