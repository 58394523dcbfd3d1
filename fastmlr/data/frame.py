"""What every format is read into: rows under titled columns, which have no meaning yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr.data.columns import Column, titled, titles_of
from fastmlr.data.matrices import Matrix
from fastmlr.data.names import Choice, FirstOf, choose
from fastmlr.labels import Known

Where = Callable[[int], str]  # a row's place in its file, for a message


@dataclass
class Coded:
    """Columns as one matrix, of a number, a place among the column's levels, or NaN."""

    titles: list[str]
    values: Matrix  # float32 [rows, columns]
    levels: dict[int, list[str]]  # of each nominal column
    unusable: set[int]  # free text and dates


@dataclass
class Block:
    """Features or labels that a file holds as a matrix."""

    values: Matrix
    names: Sequence[str] | None = None  # None where only their places tell them apart
    known: Known | None = None
    from_lists: bool = False


@dataclass
class Frame:
    path: Path
    lines: Sequence[int]  # of each row
    columns: list[Column]
    unit: str = "line"  # what `lines` counts: "line", "row" or, for data in memory, "record"
    kind: str | None = None  # where the format decides it. Texts or images are then column 0
    row_names: Column | None = None  # a first column that has no title
    overflow: ValueError | None = None  # to raise unless the last column lists labels
    label_columns: list[Column] = field(default_factory=list)  # where the file says which they are
    coded: Coded | None = None  # all the columns, of which `columns` then holds only some values
    features: Block | None = None
    labels: Block | None = None
    folders: Sequence[Path] = ()  # where the format's layout keeps the images

    @staticmethod
    def of_lists(
        path: Path,
        inputs: list[Any],
        labels: list[Any] | None = None,
        names: Sequence[str] | None = None,
        *,
        kind: str = "images",
        lines: Sequence[int] = (),
        folders: Sequence[Path] = (),
    ) -> "Frame":
        """For a format that itself says which is the input, and which its labels."""
        listed = [] if labels is None else [Column("labels", labels, names)]
        columns = [Column("text" if kind == "text" else "path", inputs), *listed]
        lines, unit = (lines, "line") if lines else (range(1, len(inputs) + 1), "row")
        return Frame(path, lines, columns, unit, kind, label_columns=listed, folders=folders)

    @property
    def titles(self) -> list[str]:
        return titles_of(self.columns)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def chosen(self, choice: Choice | None, argument: str = "labels") -> list[Column]:
        if isinstance(choice, FirstOf):
            if present := titled(self.columns, *choice):
                return present if all(x.share_of_ticks == 1 for x in present) else present[:1]
            choice = choice[0]
        places = [] if choice is None else choose(self.path, self.titles, choice, argument)
        return [self.columns[place] for place in places]

    def take(self, rows: np.ndarray) -> "Frame":
        taken = {column: column.take(rows) for column in self.columns}
        return replace(
            self,
            lines=[self.lines[row] for row in rows],
            columns=list(taken.values()),
            label_columns=[taken[column] for column in self.label_columns],
            row_names=self.row_names and self.row_names.take(rows),
        )
