"""What a crash or a refusal says, less what differs from one module to the next."""

import re
from collections.abc import Sequence

from ...ir.types import TYPES

Patterns = Sequence[tuple[str, str]]
"""Regular expressions, each with its replacement."""

STRAY_ACCESS = "stray access"
TYPE_NAME = rf"(?i)\b({'|'.join(TYPES)})\b"
_DEATH = r"(?m)^[\w -]+ died \(.*?\):?"
_SPOILT_HEAP = re.compile(
    r"\b(malloc\w*|free|realloc|munmap_chunk)\(\): |double free|corrupted (size|double)"
)
"""The allocator notices a stray write long afterwards, so its words say nothing of the cause."""
_CHATTER = (
    r"(?m)^(?!F\d{4} )(.*\n)?Traceback \(most recent call last\):\n( .*\n)*.*\n?"
    r"|^([IW]\d{4} |WARNING\b).*\n?"
)
"""A backend may log these as it starts, which would make its first crash look like no other."""
_VARYING: Patterns = [
    (rf"\b({'|'.join(TYPES)})\[[^\]]*\](\{{[^}}]*\}})?|\w+<[^ ]*>", "SHAPE"),
    (TYPE_NAME, "TYPE"),
    (r"\b(maximum|minimum)\b", "EXTREME"),
    (r"%[\w.-]+( \([\w-]+\))?|\b[a-z][\w-]*(\.\d+)+", "%"),
    (r"[\w.+-]*(/[\w.+-]+)+/", ""),
    (r"\b(EQ|NE|LT|LE|GT|GE)\b", "DIRECTION"),
    (r"-?\b(0x[0-9a-f]+|\d+(\.\d+)?)\b", "N"),
    (r"\b(N|SHAPE)(, ?\1\b)+", r"\1"),
]
_LONGEST_COMPLAINT = 160


def last_words(log: str, by_signal: bool = False) -> str:
    """The line of a dead process's output that is likeliest to say why it died."""
    log = re.sub(_CHATTER, "", log) if by_signal else log
    lines = [x for x in log.splitlines() if x.strip() and not re.match(r"\s+@|\*\*\*", x)]
    fatal = [x for x in lines if re.match(r"F\d{4} |LLVM ERROR| +what\(\): |.*Assertion", x)]
    # A log line starts with the time and the thread, which would make each crash look new.
    return re.sub(r"^F\d{4} [\d:.]+ +\d+ ", "", (fatal[:1] or lines[-1:] or [""])[0]).strip()[:2000]


def complaint(diagnostic: str, patterns: Patterns = ()) -> str:
    """One line that is the same wherever one fault shows. Empty if it says nothing of the cause.

    `patterns` are the backend's own, and see the whole text.
    """
    if _SPOILT_HEAP.search(diagnostic):
        return ""
    for pattern, replacement in [(_DEATH, ""), *patterns]:
        diagnostic = re.sub(pattern, replacement, diagnostic)
    line = diagnostic.strip().partition("\n")[0]
    for pattern, replacement in _VARYING:
        line = re.sub(pattern, replacement, line)
    return line.strip()[:_LONGEST_COMPLAINT]


def manner_of_death(signal: str, diagnostic: str) -> str:
    is_stray = signal in ("SIGSEGV", "SIGBUS") or _SPOILT_HEAP.search(diagnostic)
    return STRAY_ACCESS if is_stray else signal
