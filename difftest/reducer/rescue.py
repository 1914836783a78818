"""Saves the progress of a reduction that is interrupted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..transform.runs import Run

_progress: ContextVar[list[Run] | None] = ContextVar("reduction", default=None)


def note_failing(run: Run) -> None:
    """Record the smallest run so far that is known to fail."""
    if (latest := _progress.get()) is not None:
        latest[:] = [run]


@contextmanager
def on_interrupt(save: Callable[[Run], None]) -> Iterator[None]:
    """If the body is interrupted while it reduces, save the best run before passing that on."""
    latest: list[Run] = []
    token = _progress.set(latest)
    try:
        yield
    except KeyboardInterrupt:
        if latest:
            save(latest[0])
        raise
    finally:
        _progress.reset(token)
