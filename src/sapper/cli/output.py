"""All that the command line prints."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer


def show(lines: Iterable[str], *, error: bool = False) -> None:
    from sapper.report.text import visible

    for line in lines:
        typer.echo(visible(line), err=error)


def show_error(message: str) -> None:
    show([f"error: {message}"], error=True)


@contextmanager
def resumable() -> Iterator[None]:
    """Around work that saves as it goes, so that Ctrl-C loses little."""
    try:
        yield
    except KeyboardInterrupt:
        show_error("interrupted. Run the same command to resume.")
        raise typer.Exit(3) from None
