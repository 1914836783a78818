"""Hands out a campaign's work and records what comes back. Only this process writes files."""

import contextlib
import math
import signal
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...ir import ExecutionError, HloError
from ..findings.catalogue import Catalogue
from ..generate.guidance import Guidance
from ..process.supervisor import WorkerLostError
from ..process.workers import Worker
from .journal import Journal
from .page import report_file, write_report
from .pool import Executor, Pool, Task
from .settings import Settings
from .state import Feedback, State
from .summary import Report
from .tasks import Checked, check_batch, device_name, module_text
from .triage import Suspect, Triaged, repeated_finding, triage
from .trials import Recipe

_CHECKPOINT_SECONDS, _REPORT_SECONDS = 5, 120
_BACKLOG_PER_WORKER = 4
_LATE_SHRINK_SECONDS = 15
"""The time that a reduction gets once the campaign's own time is up."""
_TRIAGE_SHARE = 0.3
"""Once triage has had this share of the workers' time, no repeat is reduced."""
_MOST_SET_ASIDE = 20
_MOST_NODES_LOST = 3
"""A task that has lost more nodes than this may be what takes them down."""
_MOST_REFUSALS = 200


def _described(error: Exception) -> tuple[str, str]:
    """Describes an error in one line, and in full."""
    if isinstance(error, WorkerLostError):
        return f"a worker was lost: {error.message.splitlines()[0]}", error.message
    first_line = f"{type(error).__name__}: {error}".splitlines()[0]
    return first_line[:200], "".join(traceback.format_exception(error))


def _tally(counts: Counter[str], message: str, most: int) -> int:
    """Counts a message in a table of bounded size, and returns its count."""
    message = message if message in counts or len(counts) < most else "others"
    counts[message] += 1
    return counts[message]


class _Death(NamedTuple):
    """A worker died or hung in a batch, and none of the modules has yet failed by itself."""

    error: WorkerLostError
    batch: Sequence[int]


class _Coordinator:
    def __init__(self, settings: Settings, state: State, journal: Journal, pool: Pool) -> None:
        self.settings, self.state, self.journal, self.pool = settings, state, journal, pool
        self.catalogue = Catalogue(settings.folder, settings.mute)
        self.batches = state.batches()
        self.retries = deque([self.probing()])
        self.in_triage: set[int] = set()
        self.recipes: dict[int, Recipe | None] = {}
        self.deaths: list[_Death] = []
        self.started = time.monotonic() - state.seconds

    def report(self) -> Report:
        return Report(self.state, self.catalogue.causes(self.state.counts))

    @property
    def seconds_left(self) -> float:
        return (self.state.most_seconds or math.inf) - (time.monotonic() - self.started)

    def run(self, progress: Callable[[Report], None], stopping: threading.Event) -> None:
        self.catalogue.tidy()
        self.checkpoint()
        saved = published = time.monotonic()
        while not stopping.is_set():
            while self.pool.free and (task := self.next_task()):
                self.submit(task)
            is_over = self.seconds_left <= 0 and not self.state.pending
            if (self.pool.free or is_over) and not self.pool.busy:
                self.state.finished = True
                return
            self.pool.wait(0.25)
            self.state.seconds = time.monotonic() - self.started
            if time.monotonic() - saved > _CHECKPOINT_SECONDS:
                self.checkpoint()
                saved = time.monotonic()
            if time.monotonic() - published > _REPORT_SECONDS:
                self.publish()
                published = time.monotonic()
            progress(self.report())

    def probing(self, again: bool = False) -> Task:
        """Only a worker can say what the backend runs on, and whether it runs at all."""

        def failed(error: Exception) -> None:
            if again:
                raise error if isinstance(error, HloError) else ExecutionError(_described(error)[0])
            self.retries.append(self.probing(again=True))

        named = partial(setattr, self.state, "device")
        return Task(device_name, (self.settings,), self.long_patience, named, failed)

    def submit(self, task: Task) -> None:
        def on_error(error: Exception) -> None:
            self.state.workers_lost += isinstance(error, WorkerLostError)
            lost_its_node = isinstance(error, WorkerLostError) and error.failure == "node"
            if lost_its_node and task.nodes_lost < _MOST_NODES_LOST:
                self.retries.append(replace(task, nodes_lost=task.nodes_lost + 1))
            else:
                task.on_error(error)

        self.pool.submit(replace(task, on_error=on_error))

    def checkpoint(self) -> None:
        self.state.sample()
        self.journal.save(self.state)

    def publish(self) -> None:
        write_report(Report.of(self.state, self.catalogue), report_file(self.settings.folder))

    def next_task(self) -> Task | None:
        """Triage gets at most half of the workers, since one reduction makes repeats cheap."""
        if self.retries:
            return self.retries.popleft()
        waiting = [n for n in self.state.pending if n not in self.in_triage]
        has_room = len(self.in_triage) < max(1, self.pool.size // 2)
        is_swamped = len(waiting) > _BACKLOG_PER_WORKER * self.pool.size
        may_check = self.seconds_left > 0 and not is_swamped and not (waiting and has_room)
        if may_check and (numbers := next(self.batches, None)):
            return self.checking(numbers, self.state.guidance_for(numbers[0]))
        if not waiting:
            return None
        suspect = self.journal.load_suspect(waiting[0])
        return self.triaging(replace(suspect, recipe=self.recipes.pop(suspect.number, None)))

    # Checking

    def checking(self, numbers: Sequence[int], guidance: Guidance, again: bool = False) -> Task:
        """A second try runs the backend in its own process, so that a death is a verdict."""
        settings, patience = self.settings, self.settings.timeout
        if again and not settings.traits.has_own_process:
            settings = replace(settings, options={**settings.options, **self.isolation})
        if again or settings.traits.has_own_process:
            patience = self.long_patience
        failed = self.module_failed if again else self.batch_failed
        return Task(
            check_batch,
            (settings, numbers, guidance, self.seconds_left),
            patience,
            self.checked,
            partial(failed, numbers, guidance),
        )

    @property
    def isolation(self) -> dict[str, object]:
        return {"isolated": True, "timeout": self.settings.timeout}

    @property
    def long_patience(self) -> float:
        """The timeout for a task that has its own timeout on each run of the backend."""
        return 5 * max(self.settings.timeout, 60)

    def batch_failed(self, numbers: Sequence[int], guidance: Guidance, error: Exception) -> None:
        if isinstance(error, WorkerLostError):
            self.deaths.append(_Death(error, numbers))
        self.retries.extend(self.checking([n], guidance, again=True) for n in numbers)

    def module_failed(self, numbers: Sequence[int], guidance: Guidance, error: Exception) -> None:
        (number,) = numbers
        self.deaths = [death for death in self.deaths if number not in death.batch]
        self.state.add(number, Feedback("error"))
        if self.note_error(number, error):
            keep = partial(self.journal.set_module_aside, "errors", number)
            args = (self.settings, number, guidance)
            # If the generator is what breaks, there is no module to keep.
            self.retries.append(
                Task(module_text, args, self.settings.timeout, keep, lambda _: None)
            )

    def note_error(self, number: int, error: Exception, suspect: Suspect | None = None) -> bool:
        """Counts a fault of hlocheck's own, and says whether its message is new."""
        line, text = _described(error)
        is_new = _tally(self.state.errors, line, _MOST_SET_ASIDE) == 1
        if suspect:
            self.set_aside("errors", suspect, f"{suspect.verdict}\n\n{text}")
        elif is_new:
            self.journal.set_aside("errors", number, text)
        return is_new

    def set_aside(self, kind: str, suspect: Suspect, text: str) -> None:
        self.journal.set_aside(kind, suspect.number, text, suspect.run)
        self.journal.set_module_aside(kind, suspect.number, str(suspect.run.module))

    def checked(self, checked: Checked) -> None:
        suspects = {suspect.number: suspect for suspect in checked.suspects}
        for number, feedback in sorted(checked.feedback.items()):
            if suspect := suspects.get(number):
                self.suspect(suspect, feedback)
            elif refusal := checked.refusals.get(number):
                _tally(self.state.refusals, refusal, _MOST_REFUSALS)
            self.state.add(number, feedback)
        fatal = {n for n, suspect in suspects.items() if suspect.failure in ("crash", "hang")}
        self.deaths = [death for death in self.deaths if fatal.isdisjoint(death.batch)]
        for death in [x for x in self.deaths if all(map(self.state.is_checked, x.batch))]:
            self.deaths.remove(death)
            text = f"{death.error.message}\nThe worker was checking modules {list(death.batch)}."
            self.journal.set_aside("unconfirmed", death.batch[0], text)
            self.state.unconfirmed[death.error.failure] += 1

    def suspect(self, suspect: Suspect, feedback: Feedback) -> None:
        if suspect.failure not in ("crash", "hang") and "isolated" not in self.settings.options:
            options = suspect.run.options
            if options.get("isolated"):
                options = {k: v for k, v in options.items() if k not in self.isolation}
            suspect = replace(suspect, run=replace(suspect.run, options=options))
        signature = suspect.signature(self.settings.backend)
        if signature.complaint and (earlier := repeated_finding(signature, self.report().known)):
            self.state.counts[earlier.finding.name] += 1
        else:
            self.journal.save_suspect(suspect, feedback)
            self.state.pending.append(suspect.number)
            self.recipes[suspect.number] = suspect.recipe

    # Triage

    def triaging(self, suspect: Suspect, again: bool = False, reduces: bool = True) -> Task:
        self.in_triage.add(suspect.number)
        settings, started = self.settings, time.monotonic()
        seconds = min(settings.shrink_seconds, max(self.seconds_left, _LATE_SHRINK_SECONDS))
        is_thrifty = self.state.triage_seconds > _TRIAGE_SHARE * self.state.seconds * self.pool.size
        known = [
            cause
            for cause in self.report().known
            if any(e.finding.failure == suspect.failure for e in cause.examples)
            and cause.finding.backend == settings.backend
        ]
        return Task(
            triage,
            (suspect, settings.backend, known, seconds if reduces else 0, is_thrifty),
            seconds + self.long_patience,
            partial(self.triaged, suspect, started),
            partial(self.triage_failed, suspect, again),
        )

    def triage_failed(self, suspect: Suspect, again: bool, error: Exception) -> None:
        if again:
            self.note_error(suspect.number, error, suspect)
            self.settle(suspect)
            return
        was_lost = isinstance(error, WorkerLostError)
        if was_lost and not self.settings.traits.has_own_process:
            options = {**suspect.run.options, **self.isolation}
            suspect = replace(suspect, run=replace(suspect.run, options=options))
        # If some variant of it breaks hlocheck, the failure is still worth having as it is.
        self.retries.append(self.triaging(suspect, again=True, reduces=was_lost))

    def triaged(self, suspect: Suspect, started: float, triaged: Triaged) -> None:
        state = self.state
        state.triage_seconds += time.monotonic() - started
        if triaged.evidence:
            origin = {
                "seed": self.settings.seed,
                "number": suspect.number,
                "seconds": round(started - self.started, 1),
            }
            finding = replace(triaged.evidence.finding, origin=origin)
            self.catalogue.add(replace(triaged.evidence, finding=finding))
            state.counts[finding.name] += 1
        elif triaged.repeats:
            state.counts[triaged.repeats] += 1
        else:
            if state.unconfirmed[suspect.failure] < _MOST_SET_ASIDE:
                self.set_aside("unconfirmed", suspect, str(suspect.verdict))
            state.unconfirmed[suspect.failure] += 1
        self.settle(suspect)
        if triaged.evidence:
            self.checkpoint()

    def settle(self, suspect: Suspect) -> None:
        self.state.pending.remove(suspect.number)
        self.in_triage.remove(suspect.number)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set a flag, so that they never land halfway through a change of state."""
    stopping = threading.Event()

    def handle(*_: object) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    is_main = threading.current_thread() is threading.main_thread()
    before = {s: signal.signal(s, handle) for s in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_campaign(
    settings: Settings,
    examples: int | None,
    seconds: float | None,
    jobs: int | Sequence[Executor] = 0,
    progress: Callable[[Report], None] = lambda _: None,
    resume: bool = False,
) -> Report:
    """Stops at whichever limit comes first, or at Ctrl-C. With no jobs it runs in this process.

    A campaign with these settings that was cut short goes on. With `resume`, so does one that
    finished. The limits count from its first start.
    """
    settings.validate()
    journal = Journal(settings)
    with journal.locked(), _deferred_signals() as stopping:
        earlier = journal.load(even_finished=resume)
        state = earlier or State(settings.identity())
        state.handling = settings.handling()
        state.most_modules, state.most_seconds, state.finished = examples, seconds, False
        workers = [Worker(settings.prepare) for _ in range(jobs)] if isinstance(jobs, int) else jobs
        if not workers and settings.prepare:
            settings.prepare()
        with contextlib.closing(Pool(workers)) as pool:
            coordinator = _Coordinator(settings, state, journal, pool)
            with contextlib.suppress(KeyboardInterrupt):
                coordinator.run(progress, stopping)
            coordinator.checkpoint()
        coordinator.publish()
    report = Report.of(state, coordinator.catalogue)
    return replace(report, resumed=state is earlier)
