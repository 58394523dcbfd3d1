"""`evaluate`, `predict` and `neighbours`. Each kind of model has a module here that serves them."""

import csv
import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated

import numpy as np
import typer

from fastmlr import _evaluation
from fastmlr._core import checks, storage
from fastmlr._core.terminal import plain, print_table
from fastmlr.cli import options

Model = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that train wrote.")]


@dataclass(frozen=True)
class Scored:
    """A model's answers. Arrays are [rows, labels]."""

    row_names: list[str]
    label_names: list[str]
    scores: np.ndarray  # in [0, 1]; evaluate only ranks them, so logits serve there too
    predicted: np.ndarray  # at the model's own threshold
    truth: np.ndarray | None = None
    known: np.ndarray | None = None


def evaluate(
    model: Model,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Labelled data.")],
    device: options.Device = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Add a row per label.")] = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the figures here.")
    ] = None,
    images: options.Images = None,
    convention: options.Convention = None,
) -> None:
    """Measure a saved model on labelled data."""
    layout = {name: x for name, x in (("images", images), ("convention", convention)) if x}
    if layout and storage.describe(model)["kind"] != "scpnet":
        raise ValueError("--images and --convention are for image models only")
    place = options.parse_device(device)
    scored: Scored = _commands(model).score_labelled(model, data, place, **layout)
    arrays = scored.truth, scored.scores, scored.predicted, scored.known
    figures = _evaluation.overall(*arrays)
    print_metrics(figures)

    by_label = _evaluation.per_label(scored.label_names, *arrays) if per_class else {}
    if per_class:
        print_table(
            ["label", *by_label[scored.label_names[0]]],
            (
                [name, *("" if x is None else f"{x:.4f}" for x in row.values())]
                for name, row in by_label.items()
            ),
        )
    if json_path:
        storage.write_json(json_path, figures | ({"per_class": by_label} if per_class else {}))


def predict(
    model: Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Files or folders.")],
    device: options.Device = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="The best N labels, whatever their scores.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="In place of the model's own.")
    ] = None,
    style: Annotated[str, typer.Option("--format", help="table, csv or json.")] = "table",
) -> None:
    """Print the labels that a saved model gives each input, best first, with their scores."""
    checks.choice("--format", style, ("table", "csv", "json"))
    scored: Scored = _commands(model).score_inputs(model, inputs, options.parse_device(device))
    if threshold is not None:
        chosen = scored.scores >= threshold
    else:
        chosen = np.ones_like(scored.predicted) if top else scored.predicted
    answers = []
    for name, scores, row in zip(scored.row_names, scored.scores, chosen, strict=True):
        best = sorted(np.flatnonzero(row), key=lambda label: -scores[label])[:top]
        answers.append((name, {scored.label_names[x]: round(float(scores[x]), 4) for x in best}))

    if style == "json":
        print(json.dumps([{"input": name, "labels": labels} for name, labels in answers], indent=2))
    elif style == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["input", "label", "score"])
        for name, labels in answers:
            lines = [[_cell(name), _cell(label), score] for label, score in labels.items()]
            writer.writerows(lines or [[_cell(name), "", ""]])  # no label, but still a row
    else:
        rows = (
            [name, ", ".join(f"{x} {labels[x]:.2f}" for x in labels)] for name, labels in answers
        )
        print_table(["input", "labels"], rows, text_columns=2)


def neighbours(
    model: Model,
    name: Annotated[str, typer.Argument(metavar="LABEL")],
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 10,
) -> None:
    """Show a label's neighbours: in SCPNet's prior, or in DCSPE's latent space."""
    measure, values = _commands(model).neighbours(model, name, top)
    print_table(["neighbour", measure], ([label, f"{x:.5f}"] for label, x in values.items()))


def print_metrics(figures: dict[str, float]) -> None:
    print_table(["metric", "value"], ([name, f"{value:.4f}"] for name, value in figures.items()))


def _commands(model: Path) -> ModuleType:
    """The module with `score_labelled`, `score_inputs` and `neighbours` for this kind of model."""
    kind = storage.describe(model)["kind"]
    checks.choice(f"the kind of model in {model}", kind, ("dcspe", "scpnet"))
    return importlib.import_module(f"fastmlr.cli.{kind}")


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
