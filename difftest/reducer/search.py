"""Shrinks a failing run, by edits to the IR that keep it failing."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...ir import HloError, limits, verify
from ...ref.interpreter import Interpreter
from ...ref.running import on_devices
from ..transform.privacy import with_file_names_only
from ..transform.runs import Run
from ..transform.surgery import without_calls
from .aliases import with_aliases_of
from .edits import DETAILS, STRUCTURE, Attempt, Editor, around, much_smaller
from .naming import plainly_named
from .rescue import note_failing
from .sharding_edits import has_whole_regions

LARGE = 1 << 18
"""Elements. Checking more costs more than compiling does."""
_LEAST_SECONDS_PER_ELEMENT = 2e-7
"""Until a large run has been timed."""


def _loop_limits(run: Run) -> dict[str, float]:
    """An edit may leave a loop that never ends, so allow little more than the run needs."""
    has_loop = any(op.opcode == "while" for op in run.module.entry.walk())
    for trips in (128, 8192) if has_loop else ():
        with suppress(HloError), limits(max_loop_trips=trips):
            on_devices(run.module, run.device_args, Interpreter)
            return {"max_loop_trips": trips}
    return {}


def shrink(
    run: Run, still_fails: Callable[[Run], bool], seconds: float = 120, culprit: str | None = None
) -> Run:
    """Return the smallest run found for which `still_fails` holds.

    The search starts by shrinking large arrays, and by keeping only the surroundings of the
    `culprit`. It tries no run twice, and none that is not expected to end within `seconds`.
    """
    run = replace(run, module=with_file_names_only(run.module))
    deadline, tried = time.monotonic() + seconds, {run.fingerprint()}
    is_whole, seconds_per_element = has_whole_regions(run.module), _LEAST_SECONDS_PER_ELEMENT

    def fails(candidate: Run) -> bool:
        nonlocal seconds_per_element
        verify(candidate.module)
        started, size = time.monotonic(), candidate.elements
        if size > LARGE and started + size * seconds_per_element > deadline:
            return False
        if (fingerprint := candidate.fingerprint()) in tried:
            return False
        tried.add(fingerprint)
        found = has_whole_regions(candidate.module) >= is_whole and still_fails(candidate)
        if found:
            note_failing(candidate)
        if size > LARGE:
            seconds_per_element = (time.monotonic() - started) / size
        return found

    def first_success(attempts: Iterator[Attempt], old: Run) -> Run | None:
        while time.monotonic() < deadline and (attempt := next(attempts, None)):
            with suppress(HloError):
                if fails(candidate := attempt()):
                    return candidate
                aliased = with_aliases_of(old.module, candidate.module)
                if aliased and fails(candidate := replace(candidate, module=aliased)):
                    return candidate
        return None

    def not_large(run: Run) -> Run:
        return (run.elements > LARGE and first_success(much_smaller(run), run)) or run

    note_failing(run)
    if seconds <= 0:
        return run
    with limits(**_loop_limits(run)):
        run = not_large(run)
        if culprit:
            flat = Run(without_calls(run.module), run.device_args, run.options)
            run = first_success(around(Editor(flat), culprit), run) or run
        editor, progress = Editor(not_large(run)), True
        while progress:
            progress = False
            for stage in (*STRUCTURE, *DETAILS):
                while smaller := first_success(stage(editor), editor.run):
                    editor, progress = Editor(not_large(smaller)), True
        named = replace(editor.run, module=plainly_named(editor.module))
        with suppress(HloError):
            if fails(named):  # A user's command may look for a name.
                return named
    return editor.run
