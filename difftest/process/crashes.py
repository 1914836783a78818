"""Extracts what a crash or a refusal says, without what differs between modules."""

import re
from collections.abc import Sequence

from ...ir.types import TYPES

Patterns = Sequence[tuple[str, str]]
"""Regular expressions, each with its replacement."""

STRAY_ACCESS = "stray access"
TYPE_NAME = rf"(?i)\b({'|'.join(TYPES)})\b"
_DEATH = r"(?m)^[\w -]+ died \(.*?\):?"
_KILLED = re.compile(r"[\w -]+ died \(SIG\w+\): (.*)")
_ASIDE = "\nits last output, which may be unrelated: "
_FATAL = re.compile(
    r"F\d{4} |\S+\.\w+:\d+\] |LLVM ERROR|UNREACHABLE| *what\(\): |panic: |(?i:fatal(?! python))"
    r"|.*(Assertion\b|Check failed|panicked at)"
)
"""A line that starts like this announces the end of its process."""
_ERROR = re.compile(r"(?i)error|exception|fail|cannot|can't|unable|invalid|unsupported|unexpected")
_SOURCE_LINE = re.compile(r"([\w-]+\.(?:cc|cpp|cxx|c|h|hpp|inc|cu|rs|go|py)):(\d+)")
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
    """Returns what to append to "the process died", given the output of that process.

    Only a line that announces a failure is given as the cause. Any other may have been logged long
    before, and would make all silent deaths look like one fault.
    """
    log = re.sub(_CHATTER, "", log) if by_signal else log
    lines = [x.strip() for x in log.splitlines() if x.strip() and not re.match(r"\s+@|\*\*\*", x)]
    causes = [x for x in lines if _FATAL.match(x) or _SPOILT_HEAP.search(x)]
    causes += [x for x in lines[-1:] if not by_signal and _ERROR.search(x)]
    if not causes:
        return f"{_ASIDE}{lines[-1][:2000]}" if lines else ""
    # A log line starts with the time and the thread, which would make each crash look new.
    return ": " + re.sub(r"^F\d{4} [\d:.]+ +\d+ ", "", causes[0])[:2000]


def complaint(diagnostic: str, patterns: Patterns = ()) -> str:
    """Returns a line that is the same wherever one fault shows, or "" if no cause is stated.

    `patterns` are the backend's own replacements, and see the whole text.
    """
    diagnostic = diagnostic.partition(_ASIDE)[0]
    killed = _KILLED.match(diagnostic)  # A stored finding may quote any line of the log.
    if _SPOILT_HEAP.search(diagnostic) or (killed and not _FATAL.match(killed[1])):
        return ""
    for pattern, replacement in [(_DEATH, ""), *patterns]:
        diagnostic = re.sub(pattern, replacement, diagnostic)
    line = diagnostic.strip().partition("\n")[0]
    for pattern, replacement in _VARYING:
        line = re.sub(pattern, replacement, line)
    return line.strip()[:_LONGEST_COMPLAINT]


def source_lines(diagnostic: str, said: str) -> dict[str, str]:
    """Returns the line number of each of the compiler's files that the complaint `said` names."""
    places = reversed(_SOURCE_LINE.findall(diagnostic))
    return {file: line for file, line in places if f"{file}:N" in said}


def manner_of_death(signal: str, diagnostic: str) -> str:
    is_stray = signal in ("SIGSEGV", "SIGBUS") or _SPOILT_HEAP.search(diagnostic)
    return STRAY_ACCESS if is_stray else signal
