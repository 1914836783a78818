"""`pytest --hlocheck`. The plugin imports this file only when that option is given."""

import os
import shlex
from contextlib import ExitStack
from typing import Any
from unittest import mock

import pytest
from rich.console import Console
from rich.table import Column, Table

from ...ir import HloError
from ..evidence.policy import Policy
from .spool import DEFAULT_BYTES, DEFAULT_CALLS, open_spool
from .startup import JaxImportHook
from .summary import DEFAULT_FOLDER, HEADINGS, JobSummary, require_own_page
from .verdicts import DEFAULT_SECONDS, judge_programs


class WatchPlugin:
    """Runs in pytest's main process. The workers of xdist inherit the recorder from it."""

    def __init__(self, config: pytest.Config) -> None:
        self.summary: JobSummary | None = None
        self.out = config.invocation_params.dir / (config.option.hlocheck_out or DEFAULT_FOLDER)
        try:
            require_own_page(self.out)
        except HloError as error:
            raise pytest.UsageError(str(error)) from None
        self.recording, spools = ExitStack(), ExitStack()
        config.add_cleanup(spools.close)
        config.add_cleanup(self.recording.close)
        calls, megabytes = config.option.hlocheck_calls, config.option.hlocheck_megabytes
        most = DEFAULT_BYTES if megabytes is None else megabytes * 2**20
        self.spool = spools.enter_context(open_spool(calls or DEFAULT_CALLS, most))
        self.recording.enter_context(mock.patch.dict(os.environ, self.spool.environment()))
        hook = JaxImportHook(str(self.spool.folder))
        self.recording.callback(hook.stop)
        hook.start()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self.recording.close()
        config, option = session.config, session.config.option
        if option.collectonly:
            return
        seconds = DEFAULT_SECONDS if option.hlocheck_time is None else option.hlocheck_time
        jobs = getattr(option, "numprocesses", None) or 1
        judged = judge_programs(self.spool.programs(), Policy(), self.out, seconds, jobs)
        job = shlex.join(["pytest", *map(str, config.invocation_params.args)])
        self.summary = JobSummary(job, int(exitstatus), judged, self.out)
        self.summary.write_page()
        session.exitstatus = self.summary.exit_status

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (summary := self.summary):
            return
        terminalreporter.section("hlocheck")
        table = Table(*(Column(heading, overflow="fold") for heading in HEADINGS), box=None)
        for row in summary.rows():
            table.add_row(*row)
        console = Console(markup=False, highlight=False, color_system=None, width=200)
        with console.capture() as captured:
            console.print(table if summary.programs else "")
        for text in (*summary.details(), *captured.get().splitlines()):
            terminalreporter.line(text.rstrip())
        terminalreporter.line(summary.totals, red=bool(summary.exit_status))
        terminalreporter.line(f"see {summary.page}")
