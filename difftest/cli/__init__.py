"""The `hlocheck` command. Commands import what they need when they run, so that --help is quick."""

from typing import Any

import click

from ..process.workers import keep_freed_memory
from .bench import bench
from .common import Status, print_error
from .compile import compile_
from .corpus import corpus
from .diff import diff
from .doctor import doctor
from .fuzz import fuzz
from .reduce import reduce
from .report import report
from .run import run
from .verify import verify

__all__ = ["main"]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from ...ir import HloError, UnsupportedError

        keep_freed_memory()
        try:
            status = super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (HloError, OSError, MemoryError) as error:
            print_error(error)
            status = Status.UNJUDGED if isinstance(error, UnsupportedError) else Status.BAD_INPUT
        ctx.exit(int(status or Status.PASSED))


@click.group(
    cls=_Commands,
    commands=[verify, run, diff, reduce, fuzz, report, corpus, compile_, bench, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="hlocheck")
def main() -> None:
    """Is this HLO result right, and if not, which instruction is to blame?

    Exit status: 0 all passed, 1 something failed, 2 bad input or usage, 3 nothing failed but
    something could not be judged.
    """
