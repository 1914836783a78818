"""A campaign's files. `docs/campaigns.md` describes them.

Every write is atomic, and they come in an order that leaves a whole record at any moment: a failure
is saved before the state counts it, and is deleted only after the state has its finding.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from ...corpus.case import Case, load_inputs, save_arrays, write_atomically
from ...ir import InputError, parse
from ..findings.catalogue import Catalogue
from ..findings.legacy import symptoms_in
from ..findings.records import read_json, write_json
from ..oracle.verdict import Verdict
from ..report.state import Feedback, State
from ..report.summary import Report
from ..transform.runs import Run
from .settings import Settings
from .triage import Suspect

FORMAT_VERSION = 2
_STATES = "campaigns/*/state.json"


def load_state(path: Path) -> State:
    stored = read_json(path, FORMAT_VERSION)
    try:
        return State.from_json(stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None


def state_files(folder: Path) -> list[Path]:
    """Of the folder's campaigns, the latest first."""
    return sorted(folder.glob(_STATES), key=lambda path: -path.stat().st_mtime_ns)


def latest_state(folder: Path) -> State:
    for path in state_files(folder):
        return load_state(path)
    raise InputError(f"there is no campaign in {folder}")


def open_campaign(folder: Path, mutes: Sequence[str] = ()) -> Report:
    """The folder's latest campaign, which may be running. It changes nothing."""
    state = latest_state(folder) if state_files(folder) else State({}, finished=True)
    catalogue = Catalogue(folder, [*mutes, *state.handling.get("mute", ())])
    if not state.settings:
        state.counts.update(catalogue.names)
        if not state.counts:
            raise InputError(f"there is no campaign and no finding in {folder}")
    return Report(state, catalogue.causes(state.counts), interrupted=not state.finished)


def unfinished_seed(settings: Settings) -> int | None:
    """The seed of a campaign that has all these settings but that one, and was cut short."""
    for path in state_files(settings.folder):
        journal = Journal(settings.updated({"seed": _seed_in(path.parent.name)}))
        if journal.path == path.parent and not load_state(path).finished:
            with contextlib.suppress(InputError), journal.locked():
                return _seed_in(path.parent.name)
    return None


def _seed_in(name: str) -> int:
    digits = name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


class Journal:
    """The files of one campaign: those that are not findings."""

    def __init__(self, settings: Settings) -> None:
        digest = hashlib.sha256(json.dumps(settings.identity(), sort_keys=True).encode())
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
        try:
            yield
        finally:
            lock.release()

    def load(self, even_finished: bool) -> State | None:
        """The state to go on from, with the failures that were saved after it."""
        if not (self.path / "state.json").exists():
            return None
        state = load_state(self.path / "state.json")
        if state.finished and not even_finished:
            return None
        for path in sorted(self.path.glob("pending/[0-9]*.json")):
            stored = read_json(path, FORMAT_VERSION)
            if not state.is_checked(number := int(path.stem)):
                features = frozenset(map(tuple, stored["features"]))
                state.add(number, Feedback(stored["verdict"]["verdict"], features))
                state.pending.append(number)
        return state

    def save(self, state: State) -> None:
        write_json(self.path / "state.json", {"version": FORMAT_VERSION, **state.to_json()}, None)
        waiting = set(map(str, state.pending))
        for path in self.path.glob("pending/*"):
            if path.stem not in waiting:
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
        stored = read_json(path, FORMAT_VERSION)
        module = parse(stored["module"], str(path))
        run = Run(module, load_inputs(path.with_suffix(".npz"), module), stored["options"])
        verdict = stored["verdict"]
        if stored["version"] == 1:
            verdict |= symptoms_in(verdict["failure"], verdict["message"])
        return Suspect(number, run, Verdict.from_json(verdict))

    def set_aside(self, kind: str, number: int, text: str, run: Run | None = None) -> None:
        """Keep something that is no finding, for a person to look at."""
        path = self.path / kind / f"{number}.txt"
        if run:
            save_arrays(path.with_suffix(".npz"), Case(run.module, run.device_args))
            text += f"\noptions: {dict(run.options)}"
        write_atomically(path, text.encode())

    def set_module_aside(self, kind: str, number: int, text: str) -> None:
        # Not `.hlo`, since the folder's `.hlo` files are a corpus.
        write_atomically(self.path / kind / f"{number}.module", text.encode())
