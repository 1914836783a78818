"""Shrinks a failing run, by edits to the IR that keep it failing."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from ...ir import HloError, limits, verify
from ...ref.interpreter import Interpreter
from ...ref.running import on_devices
from ..transform.runs import Run
from ..transform.surgery import without_calls
from .edits import DETAILS, STRUCTURE, Attempt, Editor, around
from .sharding_edits import has_whole_regions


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
    """No run is tried twice, and `seconds` cuts the search short.

    It starts from the surroundings of the `culprit`, if one is known.
    """
    deadline, tried = time.monotonic() + seconds, {run.fingerprint()}
    is_whole = has_whole_regions(run.module)

    def first_success(attempts: Iterator[Attempt]) -> Run | None:
        for attempt in attempts:
            if time.monotonic() > deadline:
                break
            try:
                candidate = attempt()
                verify(candidate.module)
                if (fingerprint := candidate.fingerprint()) not in tried:
                    tried.add(fingerprint)
                    if has_whole_regions(candidate.module) >= is_whole and still_fails(candidate):
                        return candidate
            except HloError:
                continue
        return None

    with limits(**_loop_limits(run)):
        if culprit:
            flat = Run(without_calls(run.module), run.device_args, run.options)
            run = first_success(around(Editor(flat), culprit)) or run
        editor, progress = Editor(run), True
        while progress:
            progress = False
            for stage in (*STRUCTURE, *DETAILS):
                while smaller := first_success(stage(editor)):
                    editor, progress = Editor(smaller), True
    return editor.run
