"""The `fastmlr` command: thin commands over the library."""

import sys
import warnings

import typer

from fastmlr.cli import bench, check, dcspe, demo, info, saved, scpnet, suggest, tag
from fastmlr.terminal import say
from fastmlr.testing import MismatchError

app = typer.Typer(
    help="Fast kernels and trainers for multi-label learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
train = typer.Typer(help="Train a model.", no_args_is_help=True)
train.command("dcspe")(dcspe.train)
train.command("scpnet")(scpnet.train)

for command in (
    info.info,
    check.check,
    bench.bench,
    demo.demo,
    saved.evaluate,
    saved.predict,
    tag.tag,
    suggest.suggest,
    saved.neighbours,
):
    app.command()(command)
app.add_typer(train, name="train")


def main(arguments: list[str] | None = None) -> None:
    """Exits with 1 on a wrong result, and with 2 and a one-line message on bad input."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", stderr=True)
            app(arguments, prog_name="fastmlr")
    except (MismatchError, ValueError, TypeError, OSError, ImportError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1 if isinstance(error, MismatchError) else 2)
