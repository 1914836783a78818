"""`pytest --hlocheck-sanitize`. The plugin imports this file only when that option is given."""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from ...ir import HloError
from .session import DEFAULT_TARGET, simulate

_UNJUDGED = 3


class SanitizePlugin:
    """Each worker of xdist has its own plugin, which sends what it saw to the main process."""

    def __init__(self, config: pytest.Config) -> None:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            target = config.known_args_namespace.hlocheck_target or DEFAULT_TARGET
            self.simulation = stack.enter_context(simulate(target))
        except HloError as error:
            raise pytest.UsageError(str(error)) from None
        self._counts = {"launches": 0, "faults": 0, "refusals": 0}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        """A test that catches every exception must not hide a fault."""
        earlier = len(self.simulation.faults)
        result = yield
        if faults := self.simulation.faults[earlier:]:
            pytest.fail(faults[0].message, pytrace=False)
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        counts, notes = getattr(node, "workeroutput", {}).get("hlocheck", ({}, []))
        self._counts = {name: n + counts.get(name, 0) for name, n in self._counts.items()}
        for note in notes:
            self.simulation.note(note)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        counts = {name: n + len(getattr(self.simulation, name)) for name, n in self._counts.items()}
        self._counts = counts
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["hlocheck"] = counts, self.simulation.notes
        elif not (session.exitstatus or session.config.option.collectonly):
            if counts["faults"]:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif counts["refusals"] or not counts["launches"]:
                session.exitstatus = _UNJUDGED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("hlocheck")
        for note in self.simulation.notes:
            terminalreporter.line(f"note: {note}")
        counts = ", ".join(f"{name} {n:,}" for name, n in self._counts.items())
        totals = f"simulated for {self.simulation.target}: {counts}"
        terminalreporter.line(totals if self._counts["launches"] else self.simulation.totals)
