"""`train dcspe`, and DCSPE's side of `evaluate`, `predict` and `suggest`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import fastmlr
from fastmlr._trainers.curves import Panel
from fastmlr.cli import options, overview, rows, runs, saved
from fastmlr.terminal import say

_BLOCK = 2**24  # scores that are held at a time
_PANELS = [
    Panel("loss per batch", {"loss": "stress and DCCA"}),
    Panel("held-out Micro-F1", {"held_out_micro_f1": "the head alone"}),
]


@runs.claims_out
def train(
    data: Annotated[
        Path,
        typer.Argument(
            metavar="TRAIN",
            help="Texts as JSONL, CSV or fastText lines; or ARFF, XMC, LIBSVM, CSV, .npz or .mat.",
        ),
    ],
    out: options.Out,
    test: Annotated[Path | None, typer.Option(help="Labelled rows to measure on.")] = None,
    labels: Annotated[
        str | None,
        typer.Option(
            help="The label columns: names, a glob, a count or an XML file. For texts, also the "
            "one field or column that lists their labels."
        ),
    ] = None,
    categories: Annotated[
        str | None, typer.Option(help="Columns of a CSV file to read as categories, not numbers.")
    ] = None,
    text: options.Text = None,
    separator: options.Separator = None,
    preset: Annotated[str | None, typer.Option(help="default or paper.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    assignments: options.Settings = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a multi-label classifier on texts, or on rows of features."""
    model = fastmlr.DCSPE(random_state=0, device=options.parse_device(device), verbose=True)
    named = {"preset": preset, "random_state": seed, "epochs": epochs, "batch_size": batch_size}
    model.set_params(**options.parse_settings(assignments, model.get_params().keys() - {"device"}))
    model.set_params(**{name: value for name, value in named.items() if value is not None})

    with overview.reading(data) as tell:
        training = rows.for_training(data, text, labels, separator, categories)
        names = training.columns.label_names
        tell(training.summary, names, training.Y, training.known)
    testing = None
    if test:
        with overview.reading(test) as tell:
            testing = rows.to_measure(test, training.columns, separator=separator)
            tell(f"{testing.Y.shape[0]:,} rows", names, testing.Y, testing.known)
    model.fit(training.X, training.Y, known=training.known, **training.names)
    if model.lam_scores_:
        say(f"Held-out rows chose λ = {model.lam_:g}.")
    figures = {}
    try:
        figures = model.evaluate(testing.X, testing.Y, known=testing.known) if testing else {}
    finally:  # a failed or interrupted measurement must not cost the model
        runs.write(model, figures, _PANELS, out, None if test else "--test")


def evaluate(
    model: Path, data: Path, device: torch.device, per_class: bool, **layout: str
) -> dict[str, Any]:
    estimator, columns = _load(model, device, layout)
    test = rows.to_measure(data, columns, **layout)
    return estimator.evaluate(test.X, test.Y, known=test.known, per_class=per_class)


def score_inputs(
    model: Path, inputs: list[Path], device: torch.device, **layout: str
) -> Iterator[saved.Scored]:
    estimator, columns = _load(model, device, layout)
    files = [rows.to_predict(path, columns, **layout) for path in inputs]
    for path, x in zip(inputs, files, strict=True):
        for _, block in _blocks(estimator, x, f"{path}:" if len(inputs) > 1 else ""):
            yield block


def score_labelled(
    model: Path, data: Path, device: torch.device, **layout: str
) -> Iterator[tuple[saved.Scored, np.ndarray]]:
    """Blocks of scores, each with a mask of the labels that may be missing from `data`."""
    estimator, columns = _load(model, device, layout)
    labelled = rows.to_complete(data, columns, **layout)
    for part, block in _blocks(estimator, labelled.X):
        yield block, labelled.candidates(part)


def neighbours(model: Path, name: str, top: int) -> tuple[str, dict[str, float]]:
    return "distance", fastmlr.DCSPE.load(model).neighbours(name, top)


def _load(
    folder: Path, device: torch.device, layout: dict[str, str]
) -> tuple["fastmlr.DCSPE", rows.Columns]:
    model = fastmlr.DCSPE.load(folder, device=device)
    if layout.keys() - {"labels"} and model.text_fields_ is None:
        raise ValueError("--text and --separator are for models of text only")
    if hasattr(model, "feature_names_in_"):
        del model.feature_names_in_  # the reader matches the columns by name, and gives arrays
    return model, rows.Columns(model.feature_names_, model.label_names_, model.text_fields_)


def _blocks(
    model: "fastmlr.DCSPE", x: Any, prefix: str = ""
) -> Iterator[tuple[slice, saved.Scored]]:
    """Some rows at a time, so that memory does not grow with rows × labels."""
    one_class_per_row = model.predict(x[:1]).ndim == 1
    step = max(1, _BLOCK // len(model.label_names_))
    for top in range(0, x.shape[0], step):
        part = slice(top, top + step)
        scores = model.predict_proba(x[part])
        if one_class_per_row:
            predicted = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
        elif model.threshold_ is None:
            predicted = model.predict(x[part]) > 0
        else:
            predicted = scores >= model.threshold_
        names = [f"{prefix}{top + number + 1}" for number in range(len(scores))]
        yield part, saved.Scored(names, model.label_names_, scores, predicted)
