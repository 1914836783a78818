"""`hlocheck verify`."""

from typing import Any

import click

from ... import ir
from ...ir import Source, find_modules
from .common import Status, json_option, print_error, print_json
from .limits import limit_options


def _verified(source: Source) -> dict[str, Any]:

    try:
        module = source.load()
        ir.verify(module)
    except ir.HloError as error:
        print_error(error)
        return {"valid": False, "error": error.message, "line": error.line, "column": error.column}
    return {"valid": True, "instructions": sum(len(c.instructions) for c in module.computations)}


@click.command()
@click.argument("files", nargs=-1, required=True)
@json_option
@limit_options
def verify(files: tuple[str, ...], as_json: bool) -> Status:
    """Parse and verify the modules in files and folders, or with - on standard input."""

    rows = []
    for source in find_modules(*files):
        rows.append({"file": source.name, **_verified(source)})
        if rows[-1]["valid"] and not as_json:
            click.echo(f"{source.name}: valid, {rows[-1]['instructions']:,} instructions")
    if as_json:
        print_json(rows)
    return Status.PASSED if all(row["valid"] for row in rows) else Status.BAD_INPUT
