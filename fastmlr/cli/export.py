"""`export`: a saved model as one file for other runtimes."""

from pathlib import Path
from typing import Annotated

import typer

import fastmlr
from fastmlr.cli import options


def export(
    folder: options.Model,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Such as model.onnx.")],
) -> None:
    """Write an image tagger as an ONNX file, from pixels to scores."""
    model = fastmlr.models.load(folder)
    options.check_output("FILE", file)
    model.export(file)
