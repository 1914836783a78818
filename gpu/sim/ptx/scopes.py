"""Reads operands, and finds what their names mean in the blocks around them."""

import re
import struct

from ..errors import PtxError
from .program import (
    Address,
    Immediate,
    JumpTargets,
    NamedValue,
    Negated,
    Operand,
    OperandList,
    Register,
    elements,
)

OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_NAME = re.compile(r"[%$_a-zA-Z][\w$.:]*")
_REGISTERS = re.compile(r"\.reg\s*\.(pred|(?:[bsuf]|bf)(8|16|32|64|128)(x2)?)\s+(.*)", re.S)


def immediate(text: str) -> Immediate:
    try:
        if size := {"0f": 4, "0d": 8}.get(text[:2].lower()):
            return Immediate(
                int.from_bytes(struct.unpack(f"{size}s", bytes.fromhex(text[2:]))[0]), size
            )
        if "x" not in text.lower() and not {".", "e", "E"}.isdisjoint(text):
            return Immediate(int.from_bytes(struct.pack(">d", float(text))), 8)
        return Immediate(int(text.rstrip("U"), 0))
    except (ValueError, struct.error):
        raise PtxError(f"cannot read the number {text[:80]!r}") from None


class BlockScope:
    """What is declared between a pair of braces, which hides the same names outside."""

    def __init__(self, parent: "BlockScope | None", number: int, mentioned: set[str]) -> None:
        self.parent, self._mentioned = parent, mentioned
        self._suffix = f"#{number}" if parent else ""
        self.declared: dict[str, Operand] = {}
        self.tables: dict[str, list[str]] = {}
        self._families: dict[str, tuple[int, int]] = {}
        """The count and the width of registers that are declared together, as in `%r<9>`."""
        self._read: dict[str, Operand] = {}

    def declare_registers(self, declaration: str) -> None:
        if not (found := _REGISTERS.fullmatch(declaration)):
            raise PtxError(f"cannot read the declaration {declaration!r}")
        width = int(found[2] or 1) * (2 if found[3] else 1)
        for name in map(str.strip, found[4].split(",")):
            if several := re.fullmatch(r"(.*)<(\d{1,9})>", name):
                self._families[several[1]] = int(several[2]), width
            else:
                self.declared[name] = Register(name + self._suffix, width)

    def _find(self, name: str) -> Operand | None:
        if name in self.tables:
            return JumpTargets(tuple(self.targets(label)[0] for label in self.tables[name]))
        if name in self.declared:
            return self.declared[name]
        stem = name.rstrip("0123456789")
        count, width = self._families.get(stem, (0, 0))
        if 0 < len(name) - len(stem) < 10 and int(name[len(stem) :]) < count:
            return Register(name + self._suffix, width)
        return self.parent._find(name) if self.parent else None

    def targets(self, label: str) -> tuple[int, ...]:
        found = None if label in self.tables else self._find(label)
        if not isinstance(found, JumpTargets):
            raise PtxError(f"there is no label {label} in this block or around it")
        return found.numbers

    def operand(self, text: str) -> Operand:
        if (found := self._read.get(text)) is None:
            found = self._read[text] = self._find(text) or self._operand(text.strip())
        return found

    def _operand(self, text: str) -> Operand:
        if text.startswith("["):
            place, *rest = OPERAND.findall(text[1:-1]) or [""]
            coordinates = elements(self.operand(rest[0])) if rest else ()
            return Address(*self._sum(place), coordinates)
        if text.startswith(("{", "(")) or "|" in text:
            items = re.split(r"[,|]", text.strip("{}()"))
            return OperandList(tuple(self.operand(x.strip()) for x in items if x.strip()))
        if text.startswith("!"):
            return Negated(self.operand(text.lstrip("!")))
        if text == "WARP_SZ":
            return Immediate(32)
        if _NAME.fullmatch(text):
            self._mentioned.add(text)
            return self._find(text) or NamedValue(text)
        if "+" in text and _NAME.match(text):
            base, offset = self._sum(text)
            if isinstance(base, NamedValue):
                return base._replace(offset=offset)
        return immediate(text)

    def _sum(self, text: str) -> tuple[Operand, int]:
        base, *terms = re.split(r"\+|(?<=\w)(?=-)", "".join(text.split()))
        return self.operand(base), sum(immediate(term).bits for term in terms)
