"""The end of `train`, and `evaluate`, `predict` and `neighbours`, for both kinds of model.

Each kind has a module here that serves them, through its estimator's public methods alone.
"""

import csv
import importlib
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Protocol

import numpy as np
import typer

from fastmlr._core import checks, storage
from fastmlr._core.terminal import plain, print_table, say
from fastmlr._trainers.curves import Panel, draw_curves
from fastmlr._trainers.results import History
from fastmlr.cli import options

Model = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that train wrote.")]


@dataclass(frozen=True)
class Scored:
    """A model's answers for some rows. Arrays are [rows, labels]."""

    row_names: list[str]
    label_names: list[str]
    scores: np.ndarray  # in [0, 1]
    predicted: np.ndarray  # at the model's own threshold

    def answers(
        self, top: int | None, threshold: float | None
    ) -> Iterator[tuple[str, dict[str, float]]]:
        """Each row's name, and its labels with their scores, best first."""
        for name, scores, chosen in zip(self.row_names, self.scores, self.predicted, strict=True):
            if top and threshold is None:
                labels = highest(scores, top)
            else:
                labels = np.flatnonzero(chosen if threshold is None else scores >= threshold)
                labels = labels[highest(scores[labels], top)]
            yield name, {self.label_names[x]: round(float(scores[x]), 4) for x in labels}


def highest(values: np.ndarray, count: int | None) -> np.ndarray:
    """The places of the highest values, best first and the earlier in a tie. Sorts only those."""
    if count is None or count >= len(values):
        return np.argsort(-values, kind="stable")
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


class Trained(Protocol):
    history_: History

    def save(self, path: Path) -> None: ...


def write_run(
    model: Trained, figures: dict[str, float], panels: list[Panel], out: Path, data_flag: str
) -> None:
    """The model, metrics.json and curves.png. `data_flag` is how a user gets `figures`."""
    model.save(out)
    storage.write_json(out / "metrics.json", figures)
    draw_curves(model.history_, panels, out / "curves.png")
    if figures:
        print_metrics(figures)
    say(f"Saved in {out}." + ("" if figures else f" Pass {data_flag} to measure a model."))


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
    figures = _commands(model).evaluate(model, data, place, per_class, **layout)
    print_metrics({name: x for name, x in figures.items() if name != "per_class"})
    if by_label := figures.get("per_class"):
        print_table(
            ["label", *next(iter(by_label.values()))],
            (
                [name, *("" if x is None else f"{x:.4f}" for x in row.values())]
                for name, row in by_label.items()
            ),
        )
    if json_path:
        storage.write_json(json_path, figures)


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
    scored = _commands(model).score_inputs(model, inputs, options.parse_device(device))
    blocks: Iterable[Scored] = [scored] if isinstance(scored, Scored) else scored
    answers = [answer for block in blocks for answer in block.answers(top, threshold)]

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
    """The module with `evaluate`, `score_inputs` and `neighbours` for this kind of model."""
    kind = storage.describe(model)["kind"]
    checks.choice(f"the kind of model in {model}", kind, ("dcspe", "scpnet"))
    return importlib.import_module(f"fastmlr.cli.{kind}")


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
