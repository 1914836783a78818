"""`hlocheck verify`."""

import click

from .common import (
    Status,
    json_option,
    print_error,
    print_json,
)
from .limits import limit_options


@click.command()
@click.argument("files", nargs=-1, required=True)
@json_option
@limit_options
def verify(files: tuple[str, ...], as_json: bool) -> Status:
    """Parse and verify modules."""
    from ... import ir

    rows = []
    for file in files:
        try:
            module = ir.load(file)
            ir.verify(module)
            rows.append(
                {
                    "file": file,
                    "valid": True,
                    "instructions": sum(len(c.instructions) for c in module.computations),
                }
            )
            if not as_json:
                click.echo(f"{file}: valid, {rows[-1]['instructions']:,} instructions")
        except ir.HloError as error:
            rows.append(
                {
                    "file": file,
                    "valid": False,
                    "error": error.message,
                    "line": error.line,
                    "column": error.column,
                }
            )
            print_error(error)
    if as_json:
        print_json(rows)
    return Status.PASSED if all(row["valid"] for row in rows) else Status.BAD_INPUT
