"""All that the command line prints."""

from collections.abc import Iterable

import typer


def show(lines: Iterable[str], *, error: bool = False) -> None:
    from sapper.report.text import visible

    for line in lines:
        typer.echo(visible(line), err=error)


def show_error(message: str) -> None:
    show([f"error: {message}"], error=True)
