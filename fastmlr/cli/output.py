"""Results as a table, CSV or JSON. Users' text stays text in each."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping

from fastmlr.terminal import plain, print_table


def print_metrics(figures: Mapping[str, float]) -> None:
    print_table(["metric", "value"], ([name, f"{value:.4f}"] for name, value in figures.items()))


def print_json(content: object, indent: int | None = 2) -> None:
    print(json.dumps(content, indent=indent))


def print_csv(columns: list[str] | None, rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([columns] if columns else [])
    writer.writerows([_cell(x) if isinstance(x, str) else x for x in row] for row in rows)


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
