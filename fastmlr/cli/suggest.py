"""`suggest`: the labels that a data set most likely lacks."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import fastmlr
from fastmlr._core import checks
from fastmlr.cli import dcspe, options, saved
from fastmlr.terminal import print_table

Suggestion = tuple[str, str, float]  # a row's name, a label and its score


def suggest(
    model: saved.Model,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Partly labelled data.")],
    top: Annotated[int, typer.Option(min=1, help="How many to list, over all rows.")] = 20,
    device: options.Device = None,
    style: options.Format = "table",
    images: options.Images = None,
    convention: options.Convention = None,
    path_column: options.PathColumn = None,
    text: options.Text = None,
    labels: options.LabelField = None,
    separator: options.Separator = None,
) -> None:
    """List the labels that are most likely missing from a data set, best first.

    They are chosen among its unknown labels or, if it marks none as unknown, among all that are
    not positive.
    """
    checks.choice("--format", style, options.FORMATS)
    layout = saved.layout_for(
        model,
        images=images,
        convention=convention,
        path_column=path_column,
        text=text,
        labels=labels,
        separator=separator,
    )
    score = _score_images if saved.kind_of(model) == "scpnet" else dcspe.score_labelled
    found = _best(score(model, data, options.parse_device(device), **layout), top)
    columns = ["input", "label", "score"]
    rows = [(name, label, round(value, 4)) for name, label, value in found]
    if style == "json":
        saved.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif style == "csv":
        saved.print_csv(columns, rows)
    else:
        print_table(columns, ([*row[:2], f"{row[2]:.4f}"] for row in rows), text_columns=2)


def _best(blocks: Iterable[tuple[saved.Scored, np.ndarray]], top: int) -> list[Suggestion]:
    """Each block comes with a mask like its scores, which is true for a candidate."""
    best: list[Suggestion] = []
    for block, candidates in blocks:
        scores = np.where(candidates, block.scores, -1)
        places = saved.highest(scores.ravel(), min(top, int(candidates.sum())))
        best += [
            (block.row_names[row], block.label_names[label], float(scores[row, label]))
            for row, label in zip(*np.unravel_index(places, scores.shape), strict=True)
        ]
        best = sorted(best, key=lambda suggestion: -suggestion[2])[:top]
    return best


def _score_images(
    model: Path, data: Path, device: torch.device, **layout: Any
) -> Iterator[tuple[saved.Scored, np.ndarray]]:
    from scipy.special import expit

    tagger = fastmlr.SCPNet.load(model, device=device)
    names = tagger.class_names
    photos = fastmlr.data.load_images(data, names, **layout)
    # In float32, high scores would tie at 1.
    scores = expit(tagger.decision_function(photos, progress=True).astype(np.float64))
    predicted = scores >= tagger.settings["threshold"]
    scored = saved.Scored(list(map(str, photos.paths)), names, scores, predicted)
    yield scored, ~photos.Y if photos.known.all() else ~photos.known
