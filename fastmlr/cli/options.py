"""Options that several commands share, and their parsing."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fastmlr._core import checks

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")]
Out = Annotated[Path, typer.Option(help="The folder for the model and metrics.json.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model in --out.")]
Preset = Annotated[str | None, typer.Option(help="A named set of settings.")]
Seed = Annotated[int | None, typer.Option(help="[default: 0]")]
Epochs = Annotated[int | None, typer.Option()]
BatchSize = Annotated[int | None, typer.Option()]
Images = Annotated[Path | None, typer.Option(help="The folder that the images' paths start from.")]
Backbone = Annotated[
    str | None,
    typer.Option(
        help="hf:NAME or hf:FOLDER for a CLIP or SigLIP model of transformers, open_clip's "
        "MODEL:WEIGHTS or MODEL:FILE, a folder, resnet18+minilm or resnet50+minilm.  "
        "[default: hf:google/siglip-base-patch16-224]"
    ),
]
Top = Annotated[int | None, typer.Option(min=1, help="The best N labels, whatever their scores.")]
Threshold = Annotated[float | None, typer.Option(min=0, max=1, help="In place of the model's own.")]
Convention = Annotated[
    str | None,
    typer.Option(help="What 1, 0 and -1 mean for images: dualcoop, cole, sarb or positives."),
]
PathColumn = Annotated[str | None, typer.Option(help="The column or field that names the images.")]
Text = Annotated[str | None, typer.Option(help="The field or column that holds the texts.")]
LabelField = Annotated[
    str | None, typer.Option(help="The labels' field or columns, where that is not plain.")
]
Separator = Annotated[
    str | None, typer.Option(help="Between the labels in a cell.  [default: ; | or ,]")
]
FORMATS = "table", "csv", "json"
Format = Annotated[str, typer.Option("--format", help="table, csv or json.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other setting.")
]


def parse_device(name: str | None) -> torch.device:
    """The named device, or else a GPU where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return checks.device("--device", name)


def parse_settings(assignments: list[str] | None, names: Collection[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is a number, true, false or none where it reads as one."""
    settings = {}
    for assignment in assignments or []:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ValueError(f"--set must be NAME=VALUE, got {assignment!r}")
        name = name.replace("-", "_")
        checks.choice("the name in --set", name, tuple(sorted(names)))
        settings[name] = _parse_value(text)
    return settings


def _parse_value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
