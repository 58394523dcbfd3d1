"""What every format is read into: rows under titled columns, which have no meaning yet."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr.data.cells import MISSING, as_number, as_text, label_value
from fastmlr.data.files import SAMPLE
from fastmlr.data.matrices import Matrix
from fastmlr.labels import Known, name_key

Where = Callable[[int], str]  # a row's place in its file, for a message


@dataclass(eq=False)
class Column:
    title: str
    values: Any  # a list, a NumPy vector of numbers, or an Arrow array
    label_names: Sequence[str] | None = None  # where the file declares them; a number is a place
    first_absent: int | None = None  # the first record that lacks this field

    @cached_property
    def key(self) -> str:
        return name_key(self.title)

    def part(self, rows: slice) -> list[Any]:
        values = self.values[rows]
        if isinstance(values, np.ndarray):
            return [None if cell != cell else cell for cell in values.tolist()]
        return values if isinstance(values, list) else values.to_pylist()

    @cached_property
    def cells(self) -> list[Any]:
        return self.values if isinstance(self.values, list) else self.part(slice(None))

    @property
    def sample(self) -> list[str]:
        """Those of the first cells that are not missing, as text."""
        return [x for x in map(as_text, self.part(slice(SAMPLE))) if x.lower() not in MISSING]

    @property
    def is_nested(self) -> bool:
        return any(
            isinstance(x, list | dict | tuple | set | np.ndarray) for x in self.part(slice(SAMPLE))
        )

    def numbers(self) -> np.ndarray | None:
        """float64 [rows] with NaN where missing, if all the cells are plain numbers."""
        values = self.values
        if isinstance(values, np.ndarray | list):
            plain = isinstance(values, np.ndarray) or {*map(type, values)} <= _NUMBER_TYPES
            return np.asarray(values, np.float64) if plain else None
        import pyarrow as pa
        import pyarrow.compute as pc

        if any(as_number(cell) == math.inf for cell in map(as_text, self.part(slice(3))) if cell):
            return None
        try:
            if pa.types.is_large_string(values.type):
                values = pc.if_else(pc.equal(values, ""), None, values)
            return np.asarray(pc.cast(values, pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowException:
            return None

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, and each row's place among them."""
        if str(getattr(self.values, "type", "")) == "large_string" and not self.values.null_count:
            coded = self.values.dictionary_encode()
            return list(map(as_text, coded.dictionary.to_pylist())), coded.indices.to_numpy()
        places: dict[str, int] = {}
        codes = [places.setdefault(as_text(x), len(places)) for x in self.part(slice(None))]
        return list(places), np.array(codes, np.int32)

    @cached_property
    def share_of_ticks(self) -> float:
        """Of 1, 0, -1 and the words for yes and no, among its values. It is 1 if it has none."""
        if self.label_names or self.is_nested:
            return 0
        if (sample := self.sample) and not any(label_value(x) in (-1, 0, 1) for x in sample):
            return 0
        cells, codes = self.distinct
        values = np.array(list(map(label_value, cells)))[codes]
        others = ~(np.isnan(values) | np.isin(values, (-1, 0, 1)))
        return 1 - others.sum() / max(np.count_nonzero(~np.isnan(values)), 1)

    def take(self, rows: np.ndarray) -> "Column":
        values = self.values
        taken = [values[x] for x in rows] if isinstance(values, list) else values.take(rows)
        return replace(self, values=taken)


_NUMBER_TYPES = {int, float, bool, type(None)}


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
    unit: str = "line"  # what `lines` counts
    kind: str | None = None  # where the format decides it. Its inputs are then the first column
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
        kind: str,
        inputs: list[Any],
        labels: list[Any] | None = None,
        label_names: Sequence[str] | None = None,
        **more: Any,
    ) -> "Frame":
        """For a format that itself says which is the input, and which its labels."""
        columns = [Column("text" if kind == "text" else "path", inputs)]
        columns += [] if labels is None else [Column("labels", labels, label_names)]
        more = {
            "lines": range(1, len(inputs) + 1),
            "unit": "line" if more.get("lines") else "row",
        } | more
        return Frame(path, columns=columns, kind=kind, label_columns=columns[1:], **more)

    @property
    def titles(self) -> list[str]:
        return [column.title for column in self.columns]

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def take(self, rows: np.ndarray) -> "Frame":
        taken = {column: column.take(rows) for column in self.columns}
        return replace(
            self,
            lines=[self.lines[row] for row in rows],
            columns=list(taken.values()),
            label_columns=[taken[column] for column in self.label_columns],
            row_names=self.row_names and self.row_names.take(rows),
        )


def flattened(column: Column) -> Iterator[Column]:
    """An inner object's fields become columns like `objects.category`, and an embedding's numbers
    columns like `embedding.0`. An object that gives labels stays whole.
    """
    first = next((cell for cell in column.part(slice(SAMPLE)) if _is_filled(cell)), None)
    items = first if isinstance(first, list) else [first]
    if all(isinstance(item, dict) and not is_label_object(item) for item in items):
        keys = {key: 0 for cell in column.cells for x in _objects(cell) for key in x}
        for key in keys if len(keys) <= _MOST_INNER_FIELDS else ():
            found = ([x[key] for x in _objects(cell) if key in x] for cell in column.cells)
            cells = [x if isinstance(first, list) else next(iter(x), None) for x in found]
            yield Column(f"{column.title}.{key}", cells)
        if len(keys) <= _MOST_INNER_FIELDS:
            return
    elif (
        len(items) > 1
        and "label" not in column.key
        and any(type(x) is float and x % 1 for x in items)
    ):
        rows = column.values
        try:
            matrix = np.stack(
                rows if isinstance(rows, list) else rows.to_numpy(zero_copy_only=False)
            )
            yield from (
                Column(f"{column.title}.{n}", x) for n, x in enumerate(matrix.astype("f4").T)
            )
            return
        except (ValueError, TypeError):  # its rows differ, so it is no embedding
            pass
    yield column


_MOST_INNER_FIELDS = 1000


def is_label_object(cell: dict[Any, Any]) -> bool:
    """Label Studio's `{"choices": [...]}`, or a number for each label, as in spaCy's `cats`."""
    return "choices" in cell or {*map(type, cell.values())} <= _NUMBER_TYPES


def _is_filled(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, list | dict) else cell is not None


def _objects(cell: Any) -> list[dict[str, Any]]:
    return [x for x in (cell if isinstance(cell, list) else [cell]) if isinstance(x, dict)]
