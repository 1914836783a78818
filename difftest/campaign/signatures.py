"""What tells one fault from another."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...ir import Computation, Instruction, Module
from ...ir.ops import RULES
from ...ir.types import PRED, TYPES, ElementType

_WIRING = frozenset(
    "parameter constant tuple get-tuple-element call fusion async-start async-done".split()
)
_REPAIRS = frozenset("broadcast reshape copy convert iota".split())
"""These often stay in a reduced module only to give another op its operand."""

_SELF_DESCRIBING = ("crash", "unsupported")
_DEATH = re.compile(
    r"^[\w -]+ died \(.*?\):?|^the process (was killed|exited) .*"
    r"|^(Fatal Python error|Stack \(|Extension modules|  File ).*"
)
"""Says that a process ended, but nothing of why."""
_VARYING = [
    (re.compile(rf"\b({'|'.join(TYPES)})\[[^\]]*\](\{{[^}}]*\}})?|\w+<[^ ]*>"), "SHAPE"),
    (re.compile(rf"\b({'|'.join(TYPES)})\b", re.IGNORECASE), "TYPE"),
    (re.compile(r"%[\w.-]+( \([\w-]+\))?|\b[a-z][\w-]*(\.\d+)+"), "%"),
    (re.compile(r"[\w.+-]*(/[\w.+-]+)+/|^JaxRuntimeError: (INTERNAL: )?"), ""),
    (re.compile(r"-?\b(0x[0-9a-f]+|\d+(\.\d+)?)\b"), "N"),
    (re.compile(r"\b(N|SHAPE)(, ?\1\b)+"), r"\1"),
]
_LONGEST_COMPLAINT = 160


def complaint_in(failure: str, message: str) -> str:
    """What a crash or a refusal said, less the names, shapes and numbers of the one module."""
    if failure not in _SELF_DESCRIBING:
        return ""
    lines = (_DEATH.sub("", line).strip() for line in message.splitlines())
    text = next(filter(None, lines), "")
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    # XLA's verifier says the same of every pass that breaks a module.
    after = re.search(r"Failed after ([\w-]+)", message)
    return (f"after {after[1]}: " if after else "") + text.strip()[:_LONGEST_COMPLAINT]


def _working(computation: Computation) -> Iterator[Instruction]:
    """Its ops and those of its loops, branches and calls, but not of reducers and comparators."""
    for op in computation.instructions:
        if op.opcode not in _WIRING:
            yield op
        if RULES[op.opcode].family == "control":
            for callee in op.called:
                yield from _working(callee)


def essential_ops(module: Module) -> list[Instruction]:
    ops = list(_working(module.entry))
    return [op for op in ops if op.opcode not in _REPAIRS] or ops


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


def _traits(op: Instruction) -> Iterator[str]:
    """Whatever is out of the ordinary about an op."""
    for n, x in enumerate((op, *op.operands[:3])):
        for leaf in x.shape.leaves():
            if leaf.is_array and leaf.type.bits < 32:
                yield f"narrow {leaf.type.kind} {n}"
            if leaf.type.kind == "unsigned":
                yield f"unsigned {n}"
            if not leaf.size:
                yield "empty"
            if leaf.size > 128:
                yield "large"
            if leaf.is_dynamic:
                yield "dynamic"
        if n and is_known_at_compile_time(x):
            yield f"constant {n}"
    if len(set(op.operands)) < len(op.operands):
        yield "repeated operand"
    window = op.attr("window")
    edges = [(w.low, w.high) for w in window] + [p[:2] for p in op.attr("padding")]
    flags = {
        "cropped": any(min(edge) < 0 for edge in edges),
        "padded": any(max(edge) > 0 for edge in edges),
        "dilated": any(w.base_dilation > 1 for w in window)
        or any(p[2] for p in op.attr("padding")),
        "window dilated": any(w.window_dilation > 1 for w in window),
        "reversed": any(w.reversed for w in window),
        "grouped": op.attr("feature_group_count") * op.attr("batch_group_count") > 1,
        "batched": any(value for name, value in op.attributes.items() if "batch" in name),
    }
    yield from (name for name, present in flags.items() if present)


@dataclass(frozen=True)
class Signature:
    backend: str
    failure: str
    complaint: str
    opcodes: frozenset[str] = frozenset()
    kinds: frozenset[str] = frozenset()
    traits: frozenset[str] = frozenset()
    passes: frozenset[str] = frozenset()
    """Empty if no pass is to blame, or if none has been tried."""

    @staticmethod
    def of(
        module: Module,
        backend: str,
        failure: str,
        message: str,
        passes: Iterable[str] = (),
        also_fails_as: Iterable[str] = (),
    ) -> "Signature":
        ops = essential_ops(module)
        types = [*map(working_type, ops), *(TYPES[name] for name in also_fails_as)]
        return Signature(
            backend,
            failure,
            complaint_in(failure, message),
            frozenset(op.opcode for op in ops),
            frozenset(map(kind_of, types)),
            frozenset(f"{op.opcode}: {trait}" for op in ops for trait in _traits(op)),
            frozenset(passes),
        )

    @property
    def title(self) -> str:
        return f"{self.failure}: {self.complaint or ' '.join(sorted(self.opcodes))}"

    def explains(self, other: "Signature") -> bool:
        """Whether the other, which may have more to it, is taken for the same fault."""
        if (self.backend, self.failure) != (other.backend, other.failure):
            return False
        if self.complaint or other.complaint:
            return self.complaint == other.complaint
        if self.passes and other.passes and self.passes.isdisjoint(other.passes):
            return False
        if not self.opcodes:
            return not other.opcodes
        return self.opcodes <= other.opcodes and not self.kinds.isdisjoint(other.kinds)
