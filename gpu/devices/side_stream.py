"""The simulator's second stream. Its work is done at once, but is unfinished until joined."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..sim import SanitizerError
from .base import Span


def _overlap(a: Span, b: Span) -> bool:
    end = min(a.offset + a.size, b.offset + b.size)
    return a.memory is b.memory and max(a.offset, b.offset) < end


class SideStream:
    def __init__(self) -> None:
        self._is_current = False
        self._unfinished: list[tuple[Span, bool]] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        self._is_current = True
        try:
            yield
        finally:
            self._is_current = False

    def join(self) -> None:
        self._unfinished.clear()

    def access(self, span: Span, writes: bool) -> None:
        """Record an access by whichever stream is current."""
        if self._is_current:
            self._unfinished.append((span, writes))
            return
        for other, other_writes in self._unfinished:
            if (writes or other_writes) and _overlap(span, other):
                raise SanitizerError(
                    "race",
                    f"the main stream {'writes' if writes else 'reads'} a buffer that the side "
                    f"stream may still be {'writing' if other_writes else 'reading'}",
                )
