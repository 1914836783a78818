"""Collects cases and findings as tests: `pytest findings/ cases/ --hlo-backend xla`.

pytest loads this file on every run, so it imports the rest of hlocheck only once it meets a case.
"""

import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .findings.records import Finding

_LISTS = {
    "backend": "Run cases on this backend.  [default: gpu; for a finding, its own]",
    "option": "A backend option, as NAME=VALUE.",
    "xfail": "A glob on the cases that are expected to fail.",
}
_WATCH_OPTIONS = {
    "out": (str, "The folder for the page and the findings.  [default: hlocheck-watch]"),
    "calls": (int, "Record this many different calls of each program.  [default: 8]"),
    "megabytes": (float, "The most disk that the recorded calls may take.  [default: 1024]"),
    "time": (float, "Seconds for judging, once the tests have ended.  [default: 1800]"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hlocheck", "HLO cases and findings")
    for name, text in _LISTS.items():
        group.addoption(f"--hlo-{name}", action="append", metavar=name.upper(), help=text)
        parser.addini(f"hlo_{name}", text, type="linelist")
    text = "Judge each distinct JAX program that the tests run."
    group.addoption("--hlocheck", action="store_true", help=text)
    text = "Run the tests' Triton kernels on the simulator, with its checks."
    group.addoption("--hlocheck-sanitize", action="store_true", help=text)
    text = "The card that --hlocheck-sanitize compiles for.  [default: H100]"
    group.addoption("--hlocheck-target", metavar="CARD", help=text)
    for name, (kind, text) in _WATCH_OPTIONS.items():
        group.addoption(f"--hlocheck-{name}", type=kind, metavar=name.upper(), help=text)


def _setting(config: pytest.Config, name: str) -> list[str]:
    return config.getoption(f"hlo_{name}") or config.getini(f"hlo_{name}")


def _options(config: pytest.Config) -> dict[str, Any]:
    from .backends.options import parse_options

    return parse_options(_setting(config, "option"))


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may already ask for the GPU."""
    if early_config.known_args_namespace.hlocheck_sanitize:
        from .kernels.pytest_hooks import SanitizePlugin

        early_config.pluginmanager.register(SanitizePlugin(early_config))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "hlo_case: an HLO module with its expected result")
    config.addinivalue_line("markers", "hlo_finding: a fault that hlocheck once found")
    if config.option.hlocheck and not hasattr(config, "workerinput"):
        from .watch.pytest_hooks import WatchPlugin

        config.pluginmanager.register(WatchPlugin(config))
    if _setting(config, "backend") or _setting(config, "option"):
        from ..ir import HloError
        from .backends import get_backend

        try:
            options = _options(config)
            for name in _setting(config, "backend"):
                get_backend(name, **options)
        except HloError as error:
            raise pytest.UsageError(str(error)) from None


def _is_case(path: Path, is_asked_for: bool) -> bool:
    """Any project may have a module beside its inputs. Only a case also has its results."""
    try:
        with zipfile.ZipFile(path.with_suffix(".npz")) as archive:
            names = set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        # If it is a damaged case, it has to fail and not vanish.
        from .findings.ownership import is_finding

        return is_asked_for or is_finding(path)
    return "out0.npy" in names or {"version.npy", "structure.npy", "check.npy"} <= names


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".hlo" or not file_path.with_suffix(".npz").is_file():
        return None
    is_named = parent.session.isinitpath(file_path)
    is_asked_for = any(_setting(parent.config, name) for name in _LISTS)
    if is_named or _is_case(file_path, is_asked_for):
        return CaseFile.from_parent(parent, path=file_path)
    return None


@cache
def _muted_in(folder: Path) -> frozenset[str]:
    """Return the findings whose cause the folder's `muted.txt` covers."""
    from .findings.catalogue import REPEATS, Catalogue
    from .findings.mutes import MUTED

    folder = folder.parent if folder.name == REPEATS else folder
    causes = Catalogue(folder, repair=False).causes({}) if (folder / MUTED).is_file() else []
    return frozenset(e.finding.name for cause in causes if cause.muted for e in cause.examples)


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from ..corpus.runner import matches
        from ..ir import HloError
        from .findings.ownership import is_finding
        from .findings.records import load_finding

        try:
            finding = load_finding(self.path) if is_finding(self.path) else None
            is_muted = finding and finding.name in _muted_in(self.path.parent)
        except HloError as error:
            raise self.CollectError(str(error)) from None
        is_listed = matches(self.path.with_suffix("").as_posix(), _setting(self.config, "xfail"))
        for backend in _setting(self.config, "backend") or [finding.backend if finding else "gpu"]:
            item = CaseItem.from_parent(self, name=backend, finding=finding)
            item.add_marker("hlo_finding" if finding else "hlo_case")
            if is_listed:
                item.add_marker(pytest.mark.xfail(reason="listed in hlo_xfail", strict=True))
            elif is_muted:
                item.add_marker(pytest.mark.xfail(reason="muted", strict=False))
            yield item


class CaseItem(pytest.Item):
    """One case on the backend that the item is named for."""

    def __init__(self, *, finding: "Finding | None", **node: Any) -> None:
        super().__init__(**node)
        self.finding = finding

    def runtest(self) -> None:
        from ..ir import HloError

        try:
            status, detail = self._replay(self.finding) if self.finding else self._compare()
        except HloError as error:
            status, detail = "invalid", str(error)
        if status in ("unsupported", "inconclusive"):
            pytest.skip(f"{status}: {detail}")
        if status not in ("pass", "close"):
            pytest.fail(detail, pytrace=False)

    def _compare(self) -> tuple[str, str]:
        from .backends import get_backend
        from .judging.cases import run_judged

        backend = get_backend(self.name, **_options(self.config))
        outcome = run_judged(backend, frozenset(), (self.path.stem, self.path))
        assert outcome
        return outcome.status, outcome.detail

    def _replay(self, finding: "Finding") -> tuple[str, str]:
        """Judge a finding again, since the judge is stricter than its stored tolerance."""
        from .findings.records import replay

        is_own = self.name == finding.backend
        options = (finding.options if is_own else {}) | _options(self.config)
        verdict = replay(finding, self.name, options)
        if is_own and verdict.verdict in ("inconclusive", "unsupported"):
            return "fail", f"nothing shows that the fault is fixed: {verdict}"
        return verdict.verdict, str(verdict)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.stem} on {self.name}"
