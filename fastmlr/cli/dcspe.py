"""`train dcspe`, and DCSPE's side of `evaluate` and `predict`."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import torch
import typer

import fastmlr
from fastmlr._core.terminal import say
from fastmlr._trainers.curves import Panel
from fastmlr.cli import options, saved

_BLOCK = 2**24  # scores that are held at a time
_PANELS = [
    Panel("loss per batch", {"loss": "stress and DCCA"}),
    Panel("held-out Micro-F1", {"held_out_micro_f1": "the head alone"}),
]


def train(
    data: Annotated[
        Path, typer.Argument(metavar="TRAIN", help="ARFF, XMC, LIBSVM, CSV, .npz or .mat.")
    ],
    out: options.Out,
    test: Annotated[Path | None, typer.Option(help="Labelled rows to measure on.")] = None,
    labels: Annotated[
        str | None, typer.Option(help="The label columns: names, a glob, a count or an XML file.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="default or paper.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    assignments: options.Settings = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a multi-label classifier on rows of features."""
    model = fastmlr.DCSPE(random_state=0, device=options.parse_device(device), verbose=True)
    named = {"preset": preset, "random_state": seed, "epochs": epochs, "batch_size": batch_size}
    model.set_params(**options.parse_settings(assignments, model.get_params().keys() - {"device"}))
    model.set_params(**{name: value for name, value in named.items() if value is not None})

    training = fastmlr.data.load_tabular(data, labels=labels)
    testing = _labelled(test, training) if test else None
    options.claim_folder(out, overwrite)
    say(f"training on {training}", stderr=True)
    model.fit(
        training.X, training.Y, known=training.known, feature_names=training.feature_names,
        label_names=training.label_names,
    )  # fmt: skip
    if model.lam_scores_:
        say(f"Held-out rows chose λ = {model.lam_:g}.")
    figures = model.evaluate(testing.X, testing.Y, known=testing.known) if testing else {}
    saved.write_run(model, figures, _PANELS, out, "--test")


def evaluate(model: Path, data: Path, device: torch.device, per_class: bool) -> dict[str, Any]:
    estimator, names = _load(model, device)
    table = _labelled(data, names)
    return estimator.evaluate(table.X, table.Y, known=table.known, per_class=per_class)


def score_inputs(model: Path, inputs: list[Path], device: torch.device) -> Iterator[saved.Scored]:
    estimator, names = _load(model, device)
    tables = [fastmlr.data.load_tabular(path, like=names) for path in inputs]
    for path, table in zip(inputs, tables, strict=True):
        prefix = f"{path}:" if len(inputs) > 1 else ""
        rows = [f"{prefix}{number}" for number in range(1, table.X.shape[0] + 1)]
        yield from _scored(estimator, table.X, rows)


def neighbours(model: Path, name: str, top: int) -> tuple[str, dict[str, float]]:
    return "distance", fastmlr.DCSPE.load(model).neighbours(name, top)


def _load(folder: Path, device: torch.device) -> tuple["fastmlr.DCSPE", SimpleNamespace]:
    model = fastmlr.DCSPE.load(folder, device=device)
    if hasattr(model, "feature_names_in_"):
        del model.feature_names_in_  # the reader matches the columns by name, and gives arrays
    return model, SimpleNamespace(
        feature_names=model.feature_names_, label_names=model.label_names_
    )


def _labelled(path: Path, like: "fastmlr.data.Table | SimpleNamespace") -> "fastmlr.data.Table":
    table = fastmlr.data.load_tabular(path, like=like)
    if not table.known.any():
        raise ValueError(f"{path} has no known label to measure on")
    return table


def _scored(model: "fastmlr.DCSPE", x: Any, row_names: list[str]) -> Iterator[saved.Scored]:
    """A block of rows at a time, so that memory does not grow with rows × labels."""
    one_class_per_row = model.predict(x[:1]).ndim == 1
    step = max(1, _BLOCK // len(model.label_names_))
    for top in range(0, len(row_names), step):
        rows = slice(top, top + step)
        scores = model.predict_proba(x[rows])
        if one_class_per_row:
            predicted = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
        elif model.threshold_ is None:
            predicted = model.predict(x[rows]) > 0
        else:
            predicted = scores >= model.threshold_
        yield saved.Scored(row_names[rows], model.label_names_, scores, predicted)
