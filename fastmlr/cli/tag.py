"""`tag`: photos' classes from their names alone."""

import os
from pathlib import Path
from typing import Annotated

import typer

import fastmlr
from fastmlr.cli import answers, options


def tag(
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTOS...", help="Files or folders.")],
    classes: Annotated[
        str, typer.Option(metavar="FILE|a,b,c", help="A file with a name on each line, or names.")
    ],
    backbone: options.Backbone = None,
    device: options.Device = None,
    top: options.Top = None,
    threshold: options.Threshold = None,
    style: options.Format = "table",
) -> None:
    """Tag photos from class names alone, with no labels and no training."""
    from fastmlr.data.class_names import read_classes

    # A mistyped file must not become a class.
    if os.path.exists(classes) or classes.lower().endswith((".txt", ".json", ".csv", ".names")):
        names = read_classes(classes)
    else:
        names = [name.strip() for name in classes.split(",") if name.strip()]
    model = fastmlr.models.zero_shot(names, backbone=backbone, device=options.parse_device(device))
    answers.print_answers(model, photos, style, top=top, threshold=threshold)
