"""The `fastmlr` command: thin commands over the library."""

import sys

import typer

from fastmlr._terminal import say
from fastmlr.cli import bench, check, dcspe, demo, info, saved
from fastmlr.validation.benchmark import MismatchError

app = typer.Typer(
    help="Fast kernels and trainers for multi-label learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
train = typer.Typer(help="Train a model.", no_args_is_help=True)
train.command("dcspe")(dcspe.train)

for command in (info.info, check.check, bench.bench, saved.evaluate, saved.predict, demo.demo):
    app.command()(command)
app.add_typer(train, name="train")


def main(arguments: list[str] | None = None) -> None:
    """Exits with 1 on a wrong result, and with 2 and a one-line message on bad input."""
    try:
        app(arguments, prog_name="fastmlr")
    except (MismatchError, ValueError, TypeError, OSError, ImportError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1 if isinstance(error, MismatchError) else 2)
