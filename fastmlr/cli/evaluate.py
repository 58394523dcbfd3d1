"""`evaluate`: a saved model's figures on labelled data."""

from pathlib import Path
from typing import Annotated

import typer

import fastmlr
from fastmlr import store
from fastmlr.cli import options, output
from fastmlr.terminal import print_table


def evaluate(
    folder: options.Model,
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
    labels: options.Labels = None,
    separator: options.Separator = None,
) -> None:
    """Measure a saved model on labelled data."""
    options.check_output("--json", json_path, [data, labels])
    if json_path and json_path.exists() and not _may_be_earlier_figures(json_path):
        raise ValueError(f"--json would replace {json_path}, which does not hold earlier figures")
    model = fastmlr.models.load(folder, device=options.parse_device(device))
    rows = fastmlr.data.load(
        data, like=model.schema_, images=images, convention=convention, path_column=path_column,
        text=text, labels=labels, separator=separator,
    )  # fmt: skip
    figures = model.evaluate(rows, per_class=per_class, progress=True)
    output.print_metrics({name: x for name, x in figures.items() if name != "per_class"})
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


def _may_be_earlier_figures(path: Path) -> bool:
    """Readers also open files that no argument names, such as photos and lists of classes."""
    with path.open("rb") as file:
        start = file.read(32)
    too_short_for_data = len(start) < 32 and (path.suffix == ".json" or not start)
    return too_short_for_data or b'"micro_f1"' in start
