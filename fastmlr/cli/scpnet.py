"""`train scpnet`, `neighbours`, and SCPNet's side of `evaluate` and `predict`."""

import os
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import fastmlr
from fastmlr._trainers.curves import Panel
from fastmlr.cli import options, overview, runs, saved
from fastmlr.terminal import say


@runs.claims_out
def train(
    data: Annotated[
        Path,
        typer.Argument(
            metavar="TRAIN", help="A list, CSV, JSON, JSONL, .npz, or VOC or YOLO data."
        ),
    ],
    out: options.Out,
    val: Annotated[Path | None, typer.Option(help="Labelled images to measure on.")] = None,
    classes: Annotated[Path | None, typer.Option(help="Class names, one on each line.")] = None,
    backbone: options.Backbone = None,
    unlisted: Annotated[
        str, typer.Option(help="What a label is that TRAIN leaves out: unknown or negative.")
    ] = "unknown",
    images: options.Images = None,
    val_images: Annotated[Path | None, typer.Option(help="[default: --images]")] = None,
    convention: options.Convention = None,
    path_column: options.PathColumn = None,
    labels: options.LabelField = None,
    separator: options.Separator = None,
    single_positive: Annotated[
        bool, typer.Option("--single-positive", help="Hide all but one positive of each image.")
    ] = False,
    keep_fraction: Annotated[
        float | None, typer.Option(help="Hide all but this share of the known labels.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="coco, voc, nuswide or cub.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    assignments: options.Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the checkpoint in --out.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train an image tagger from photos with incomplete labels."""
    named = {"backbone": backbone, "seed": seed, "epochs": epochs, "batch_size": batch_size}
    # The settings have the same names for any classes, so a wrong one is found before any reading.
    settings = options.parse_settings(assignments, fastmlr.SCPNet(["any"]).settings)
    settings |= {name: value for name, value in named.items() if value is not None}
    if single_positive and keep_fraction is not None:
        raise ValueError("choose one of --single-positive and --keep-fraction")

    layout = {
        "convention": convention,
        "path_column": path_column,
        "labels": labels,
        "separator": separator,
    }
    photos = overview.images(data, classes, unlisted, images=images, **layout)
    names, place = photos.class_names, options.parse_device(device)
    model = fastmlr.SCPNet(names, preset=preset, device=place, **settings)
    if single_positive:
        photos = photos.single_positive(seed=model.settings["seed"])
    if keep_fraction is not None:
        photos = photos.keep_fraction(keep_fraction, seed=model.settings["seed"])
    validation = None
    if val:
        folder = val_images or images
        validation = overview.images(val, names, "negative", images=folder, **layout)

    if runs.leads() and (single_positive or keep_fraction):
        say(f"training on {photos}", stderr=True)
    model.fit(photos, validation, checkpoint_dir=out, resume=resume, progress=True)
    if runs.leads():
        runs.write(model, model.metrics_, _panels(model), out, None if val else "--val")
    if "RANK" in os.environ and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _panels(model: "fastmlr.SCPNet") -> list[Panel]:
    terms = [name for record in model.history_ for name, x in record.items() if x]
    losses = {name: name for name in terms if name not in ("epoch", "map")}
    zero_shot = {"zero-shot": model.metrics_["zero_shot_map"]} if model.metrics_ else {}
    return [
        Panel("weighted loss per image", losses),
        Panel("validation mAP", {"map": "weight average"}, zero_shot),
    ]


def neighbours(model: Path, name: str, top: int) -> tuple[str, dict[str, float]]:
    weights = fastmlr.SCPNet.load(model, device="cpu").neighbours(name)
    return "weight", dict(list(weights.items())[:top])


def evaluate(
    model: Path, data: Path, device: torch.device, per_class: bool, **layout: Any
) -> dict[str, Any]:
    from fastmlr.data import load_images

    tagger = fastmlr.SCPNet.load(model, device=device)
    photos = load_images(data, tagger.class_names, "negative", **layout)
    return tagger.evaluate(photos, per_class=per_class, progress=True)


def score_inputs(model: Path, inputs: list[Path], device: torch.device) -> saved.Scored:
    return score_photos(fastmlr.SCPNet.load(model, device=device), inputs)


def score_photos(tagger: "fastmlr.SCPNet", inputs: list[Path]) -> saved.Scored:
    """For files, and folders at any depth. One bad file does not cost the rest."""
    from scipy.special import expit

    from fastmlr.data.image_files import sort_out
    from fastmlr.data.image_paths import images_under

    paths = []
    for path in inputs:
        if not (found := images_under(path) if path.is_dir() else [path]):
            raise FileNotFoundError(f"{path} holds no images")
        paths += found
    paths, left_out = sort_out(paths)
    if not paths:
        raise ValueError(left_out)
    scores = expit(tagger.decision_function(paths, progress=True))
    predicted = scores >= tagger.settings["threshold"]
    return saved.Scored(list(map(str, paths)), tagger.class_names, scores, predicted, left_out)
