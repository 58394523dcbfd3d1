"""`evaluate`, `predict` and `neighbours`, for both kinds of model.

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
from typing import Annotated, Any

import numpy as np
import typer

from fastmlr import store
from fastmlr._core import checks
from fastmlr.cli import options
from fastmlr.terminal import plain, print_table

Model = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that train wrote.")]

_LAYOUTS = {  # for each kind of model, its own flags and what another kind says to them
    "dcspe": ({"text"}, "--text is for models of text only"),
    "scpnet": (
        {"images", "convention", "path_column"},
        "--images, --convention and --path-column are for image models only",
    ),
}


@dataclass(frozen=True)
class Scored:
    """A model's answers for some rows. Arrays are [rows, labels]."""

    row_names: list[str]
    label_names: list[str]
    scores: np.ndarray  # in [0, 1]
    predicted: np.ndarray  # at the model's own threshold
    left_out: str | None = None  # names the inputs that could not be read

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
    path_column: options.PathColumn = None,
    text: options.Text = None,
    labels: options.LabelField = None,
    separator: options.Separator = None,
) -> None:
    """Measure a saved model on labelled data."""
    layout = layout_for(
        model,
        images=images,
        convention=convention,
        path_column=path_column,
        text=text,
        labels=labels,
        separator=separator,
    )
    if json_path:
        if json_path.resolve() == (model / "model.json").resolve():
            raise ValueError(f"--json must not be the model's own file, got {json_path}")
        store.prove_writable(json_path.parent)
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
        store.write_json(json_path, figures)


def predict(
    model: Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Files or folders.")],
    device: options.Device = None,
    top: options.Top = None,
    threshold: options.Threshold = None,
    style: options.Format = "table",
    text: options.Text = None,
) -> None:
    """Print the labels that a saved model gives each input, best first, with their scores."""
    checks.choice("--format", style, options.FORMATS)
    layout = layout_for(model, text=text)
    scored = _commands(model).score_inputs(model, inputs, options.parse_device(device), **layout)
    print_answers([scored] if isinstance(scored, Scored) else scored, top, threshold, style)


def print_answers(
    blocks: Iterable[Scored], top: int | None, threshold: float | None, style: str
) -> None:
    """An input that was left out is an error, once the others are printed."""
    answers: list[tuple[str, dict[str, float]]] = []
    left_out = None
    for block in blocks:
        answers += block.answers(top, threshold)
        left_out = left_out or block.left_out

    if style == "json":
        print_json([{"input": name, "labels": labels} for name, labels in answers])
    elif style == "csv":
        # An input with no label still has a row.
        lines = ((name, *pair) for name, labels in answers for pair in labels.items() or [("", "")])
        print_csv(["input", "label", "score"], lines)
    else:
        rows = (
            [name, ", ".join(f"{x} {labels[x]:.2f}" for x in labels)] for name, labels in answers
        )
        print_table(["input", "labels"], rows, text_columns=2)
    if left_out:
        raise ValueError(left_out)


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


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_csv(columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(x) if isinstance(x, str) else x for x in row] for row in rows)


def kind_of(model: Path) -> str:
    kind = store.describe(model)["kind"]
    checks.choice(f"the kind of model in {model}", kind, tuple(_LAYOUTS))
    return str(kind)


def layout_for(model: Path, **flags: Any) -> dict[str, Any]:
    """The flags on the data's layout that were given. They must suit the kind of model."""
    given, kind = {name: x for name, x in flags.items() if x}, kind_of(model)
    for other, (names, refusal) in _LAYOUTS.items():
        if other != kind and given.keys() & names:
            raise ValueError(refusal)
    return given


def _commands(model: Path) -> ModuleType:
    """The module with `evaluate`, `score_inputs` and `neighbours` for this kind of model."""
    return importlib.import_module(f"fastmlr.cli.{kind_of(model)}")


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
