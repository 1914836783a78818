"""Reads and writes a campaign's files. `docs/campaigns.md` describes them.

Every write is atomic, and they come in an order that leaves a whole record at any moment: a failure
is saved before the state counts it, and is deleted only after the state has its finding.
"""

import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

from filelock import FileLock, Timeout

from ...corpus.case import Case, load_inputs, save_arrays
from ...ir import HloError, InputError, parse
from ...ir.outputs import write_output
from ..backends import backend_names
from ..findings.catalogue import REPEATS, Catalogue
from ..findings.damage import Repairs
from ..findings.legacy import symptoms_in
from ..findings.ownership import is_finding, salvaged, state_files
from ..findings.records import NewerFormatError, read_json, write_json
from ..oracle.verdict import Verdict
from ..transform.runs import Run
from .settings import Settings
from .state import Feedback, State
from .summary import Report
from .triage import Suspect

FORMAT_VERSION = 2
_SETTINGS, _KEPT_APART = "settings.json", ("settings", "handling", "most_modules", "most_seconds")
"""A second copy of what a campaign cannot go on without."""
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def _remains(path: Path) -> State | None:
    """Rebuilds what it can of a state whose file is damaged or gone."""
    stored = salvaged(path.with_name(_SETTINGS)) | salvaged(path)
    guesses = (Settings(name, _seed_in(path.parent.name)) for name in backend_names())
    usual = (s.identity() for s in guesses if Journal(s).path.name == path.parent.name)
    if not (settings := stored.get("settings") or next(usual, None)):
        return None
    try:
        state = State.salvaged({**stored, "settings": settings})
    except _MALFORMED:
        return None
    if not state.counts:
        records = (*path.parents[2].glob("*.json"), *path.parents[2].glob(f"{REPEATS}/*.json"))
        origins = {x.stem: salvaged(x).get("origin") or {} for x in records if is_finding(x)}
        state.counts.update(
            name for name, o in origins.items() if o.get("seed") == settings["seed"]
        )
    return state


def load_state(path: Path) -> State | None:
    """Reads a state. A damaged one is set aside, and rebuilt if its settings are known."""
    try:
        return State.from_json(read_json(path, FORMAT_VERSION))
    except NewerFormatError:
        raise
    except (InputError, *_MALFORMED):
        state, times = _remains(path), path.stat()
    outcome = "its settings are lost; give the campaign's command again, with its --seed"
    if state:
        outcome = f"the campaign was rebuilt, and goes on from module {state.learnt:,}"
    if Repairs(path.parents[2]).set_aside(path, outcome) and state:
        _write_state(path, state)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # The order of campaigns stays.
    return state


def _write_state(path: Path, state: State) -> None:
    write_json(path, {"version": FORMAT_VERSION, **state.to_json()}, None)


def _with_pending(state: State, campaign: Path) -> State:
    """Count the failures that were saved after the state was."""
    saved = {
        int(path.stem): path for path in campaign.glob("pending/*.json") if path.stem.isdecimal()
    }
    for number, path in sorted(saved.items()):
        if not state.is_checked(number):
            stored = salvaged(path)
            features = frozenset(map(tuple, stored.get("features", ())))
            state.add(number, Feedback(stored.get("verdict", {}).get("verdict", "fail"), features))
            state.pending.append(number)
    return state


def _states(folder: Path) -> Iterator[State]:
    for path in state_files(folder):
        if state := load_state(path):
            yield _with_pending(state, path.parent)


def latest_state(folder: Path) -> State:
    if state := next(_states(folder), None):
        return state
    raise InputError("; ".join([f"there is no campaign in {folder}", *Repairs(folder).notes()]))


def open_campaign(folder: Path, mutes: Sequence[str] = ()) -> Report:
    """Sums up a folder: all of its findings, and the progress of its latest campaign.

    That campaign may be running. Only damaged files are changed.
    """
    state, *earlier = list(_states(folder)) or [State({}, finished=True)]
    catalogue = Catalogue(folder, [*mutes, *state.handling.get("mute", ())])
    counts = sum((each.counts for each in earlier), state.counts.copy())
    counts |= Counter(finding.name for finding in catalogue.findings)
    if not state.settings:
        state.pending = [0 for _ in folder.glob("campaigns/*/pending/*.json")]
        if not (counts or state.pending):
            notes = catalogue.repairs.notes()
            raise InputError(
                "; ".join([f"there is no campaign and no finding in {folder}", *notes])
            )
    return replace(Report.of(state, catalogue, counts), earlier=earlier)


def unfinished_seed(settings: Settings) -> int | None:
    """Finds an unfinished campaign with these settings and any seed, and returns its seed."""
    for path in state_files(settings.folder):
        journal = Journal(settings.updated({"seed": _seed_in(path.parent.name)}))
        if journal.path == path.parent and not ((state := load_state(path)) and state.finished):
            with contextlib.suppress(InputError), journal.locked():
                return _seed_in(path.parent.name)
    return None


def _seed_in(name: str) -> int:
    digits = name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


class Journal:
    """The files of one campaign, other than its findings."""

    def __init__(self, settings: Settings) -> None:
        self.identity, self._is_locked, self._has_saved = settings.identity(), False, False
        digest = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode())
        self.path = settings.folder / "campaigns" / f"{settings.seed}-{digest.hexdigest()[:8]}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock if this process dies."""
        lock = FileLock(self.path / "lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is running the campaign in {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked = False
            lock.release()

    def load(self, even_finished: bool) -> State | None:
        """Returns the state to resume from, with the failures that were saved after it."""
        path = self.path / "state.json"
        state = load_state(path) if path.exists() else None
        if not state and any(self.path.glob("pending/*.json")):
            state = State(self.identity)
        if not state or (state.finished and not even_finished):
            return None
        _with_pending(state, self.path)
        for number in list(state.pending) if self._is_locked else ():
            self._require_whole(state, number)
        return state

    def _require_whole(self, state: State, number: int) -> None:
        path, repairs = self.path / "pending" / f"{number}.json", Repairs(self.path.parents[1])
        try:
            read_json(path, FORMAT_VERSION)
            self.load_suspect(number)
        except NewerFormatError:
            raise
        except (HloError, *_MALFORMED):
            try:
                suspect = self.load_suspect(number)
                repairs.set_aside(path, "its failure was whole, and is kept")
                self.save_suspect(suspect, Feedback(suspect.verdict.verdict))
            except (HloError, *_MALFORMED):
                outcome = f"module {number} is made and checked again"
                repairs.set_aside(path, outcome, path.with_suffix(".npz"))
                state.uncheck(number)

    def save(self, state: State) -> None:
        if not self._has_saved:
            kept = {name: getattr(state, name) for name in _KEPT_APART}
            write_json(self.path / _SETTINGS, {"version": FORMAT_VERSION, **kept})
            self._has_saved = True
        _write_state(self.path / "state.json", state)
        waiting = set(map(str, state.pending))
        for path in self.path.glob("pending/*"):
            if path.stem.isdecimal() and path.stem not in waiting:
                path.unlink()

    def save_suspect(self, suspect: Suspect, feedback: Feedback) -> None:
        run, path = suspect.run, self.path / "pending" / f"{suspect.number}.json"
        save_arrays(path.with_suffix(".npz"), Case(run.module, run.device_args))
        stored = {
            "version": FORMAT_VERSION,
            "module": str(run.module),
            "options": dict(run.options),
            "verdict": asdict(suspect.verdict),
            "features": list(feedback.features),
        }
        write_json(path, stored, None)

    def load_suspect(self, number: int) -> Suspect:
        path = self.path / "pending" / f"{number}.json"
        stored = salvaged(path)
        module = parse(stored["module"], str(path))
        run = Run(module, load_inputs(path.with_suffix(".npz"), module), stored["options"])
        verdict = stored["verdict"]
        if stored["version"] == 1:
            verdict |= symptoms_in(verdict["failure"], verdict["message"])
        current = {f.name: verdict[f.name] for f in fields(Verdict) if f.name in verdict}
        return Suspect(number, run, Verdict.from_json(current))

    def set_aside(self, kind: str, number: int, text: str, run: Run | None = None) -> None:
        """Keep something that is no finding, for a person to look at."""
        path = self.path / kind / f"{number}.txt"
        if run:
            save_arrays(path.with_suffix(".npz"), Case(run.module, run.device_args))
            text += f"\noptions: {dict(run.options)}"
        write_output(path, text.encode())

    def set_module_aside(self, kind: str, number: int, text: str) -> None:
        # The suffix is not `.hlo`, because every such file under the folder is read as a case.
        write_output(self.path / kind / f"{number}.module", text.encode())
