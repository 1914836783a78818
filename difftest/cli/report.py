"""`hlocheck report`."""

from pathlib import Path

import click

from ..campaign import open_campaign
from ..report import write_report
from .common import Status, json_option, print_json
from .fuzz import mute_option, print_summary


@click.command()
@click.argument(
    "folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default="findings"
)
@mute_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the page goes.  [default: FOLDER/report.html]",
)
@json_option
def report(folder: Path, mute: tuple[str, ...], html: Path | None, as_json: bool) -> Status:
    """Sum up a folder of findings, and write its HTML report."""

    summary, html = open_campaign(folder, mute), html or folder / "report.html"
    write_report(summary, html)
    if as_json:
        print_json({**summary.to_json(), "report": str(html)})
    else:
        print_summary(summary, html)
    return Status.FAILED if summary.causes else Status.PASSED
