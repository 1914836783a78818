"""Shows how far a long command has got."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_QUIET_SECONDS, _LOG_SECONDS = 5, 30


@contextmanager
def activity(subject: str) -> Iterator[Callable[[str], None]]:
    """Show what is being done, once work of unknown length has taken a few seconds."""
    started = time.monotonic()
    with ExitStack() as stack:
        updates = []

        def say(text: str) -> None:
            if not updates and time.monotonic() - started > _QUIET_SECONDS:
                updates.append(stack.enter_context(progress(None)))
                if not Console(stderr=True).is_terminal:
                    click.echo(f"{subject}: {text}", err=True)
            for update in updates:
                update(0, f"{subject}: {text}")

        yield say


@contextmanager
def progress(total: float | None) -> Iterator[Callable[[float, str], None]]:
    """Show a live bar on a terminal, or print an occasional line elsewhere."""

    console, logged = Console(stderr=True), time.monotonic()
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)

        def update(done: float, text: str) -> None:
            nonlocal logged
            bar.update(task, completed=done, description=text)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                click.echo(text, err=True)

        yield update
