"""`predict`, `suggest` and `neighbours`: what a model says."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import fastmlr
from fastmlr import store
from fastmlr.cli import options, output
from fastmlr.terminal import print_table

Answers = Iterable[tuple[str, dict[str, float]]]  # each input's id, and its labels' scores


def predict(
    folder: options.Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Files or folders.")],
    device: options.Device = None,
    top: options.Top = None,
    threshold: options.Threshold = None,
    style: options.Format = "table",
    text: options.Text = None,
    id_column: options.IdColumn = None,
) -> None:
    """Print the labels that a saved model gives each input, best first, with their scores."""
    model = fastmlr.models.load(folder, device=options.parse_device(device))
    _print(_answers(model, inputs, top, threshold, text=text, id_column=id_column), style)


def print_answers(
    model: "fastmlr.models.Model", inputs: list[Path], style: str, **choices: Any
) -> None:
    _print(_answers(model, inputs, **choices), style)


def suggest(
    folder: options.Model,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Partly labelled data.")],
    top: Annotated[int, typer.Option(min=1, help="How many to list, over all rows.")] = 20,
    device: options.Device = None,
    style: options.Format = "table",
    images: options.Images = None,
    convention: options.Convention = None,
    path_column: options.PathColumn = None,
    text: options.Text = None,
    labels: options.Labels = None,
    separator: options.Separator = None,
    id_column: options.IdColumn = None,
) -> None:
    """List the labels that are most likely missing from a data set, best first.

    They are chosen among its unknown labels or, if it marks none as unknown, among all that are
    not positive.
    """
    model = fastmlr.models.load(folder, device=options.parse_device(device))
    rows = fastmlr.data.load(
        data, like=model.schema_, labelled="partly", images=images, convention=convention,
        path_column=path_column, text=text, labels=labels, separator=separator, id_column=id_column,
    )  # fmt: skip
    columns = ["input", "label", "score"]
    found = [(*x[:2], round(x.score, 4)) for x in model.suggest(rows, top=top, progress=True)]
    if style == "json":
        output.print_json([dict(zip(columns, row, strict=True)) for row in found])
    elif style == "csv":
        output.print_csv(columns, found)
    else:
        print_table(columns, ([*row[:2], f"{row[2]:.4f}"] for row in found), text_columns=2)


def neighbours(
    folder: options.Model,
    name: Annotated[str, typer.Argument(metavar="LABEL")],
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 10,
) -> None:
    """Show the labels that a model holds to be nearest to one."""
    found = fastmlr.models.load(folder).neighbours(name, top)
    nearness = fastmlr.models.KINDS[store.describe(folder)["kind"]].nearness
    print_table(["neighbour", nearness], ([label, f"{x:.5f}"] for label, x in found.items()))


def _answers(
    model: "fastmlr.models.Model",
    inputs: list[Path],
    top: int | None,
    threshold: float | None,
    **layout: Any,
) -> Iterator[tuple[str, dict[str, float]]]:
    schema = model.schema_
    files = [fastmlr.data.load(x, like=schema, labelled=False, **layout) for x in inputs]
    if len(files) > 1 and schema.kind == "images":  # paths need no prefix, and can share batches
        paths = [path for photos in files for path in photos.inputs]
        files = [fastmlr.data.as_dataset(paths, like=schema, labelled=False)]
    for path, rows in zip(inputs, files, strict=False):
        prefix = f"{path}:" if len(files) > 1 else ""
        for row_id, labels in model.answers(rows, top=top, threshold=threshold, progress=True):
            yield prefix + row_id, {name: round(score, 4) for name, score in labels.items()}


def _print(coming: Answers, style: str) -> None:
    """An error, such as that for a broken photo, does not cost the answers before it."""
    answers: list[tuple[str, dict[str, float]]] = []
    try:
        answers.extend(coming)
    finally:
        if answers:
            _print_all(answers, style)


def _print_all(answers: Answers, style: str) -> None:
    if style == "json":
        output.print_json([{"input": name, "labels": labels} for name, labels in answers])
    elif style == "csv":
        # An input with no label still has a row.
        lines = ((name, *pair) for name, labels in answers for pair in labels.items() or [("", "")])
        output.print_csv(["input", "label", "score"], lines)
    else:
        rows = (
            [name, ", ".join(f"{x} {labels[x]:.2f}" for x in labels)] for name, labels in answers
        )
        print_table(["input", "labels"], rows, text_columns=2)
