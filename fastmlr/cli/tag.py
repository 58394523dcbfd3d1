"""`tag`: photos' labels from class names alone."""

import os
from pathlib import Path
from typing import Annotated

import typer

import fastmlr
from fastmlr._core import checks
from fastmlr.cli import options, saved, scpnet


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
    checks.choice("--format", style, options.FORMATS)
    tagger = fastmlr.SCPNet(_names(classes), backbone=backbone, device=options.parse_device(device))
    saved.print_answers([scpnet.score_photos(tagger, photos)], top, threshold, style)


def _names(classes: str) -> list[str]:
    from fastmlr.data.class_names import read_classes

    # A mistyped file must not become a class.
    if os.path.exists(classes) or classes.lower().endswith((".txt", ".json", ".csv", ".names")):
        return read_classes(classes)
    return [name.strip() for name in classes.split(",") if name.strip()]
