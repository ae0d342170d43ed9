"""The commands that train a defense."""

from typer import Typer

defend = Typer(help="Train a model to resist attack.", no_args_is_help=True)
