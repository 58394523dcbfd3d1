"""CSV and TSV: a column for each feature and each label."""

import csv
import io
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fastmlr.data._tabular.columns import (
    Columns,
    as_number,
    feature_sources,
    to_table,
    to_table_like,
)
from fastmlr.data._tabular.label_choice import Finder, Labels, check_unique, choose, loose
from fastmlr.data._tabular.table import Names, Table
from fastmlr.data._text.files import opened, quoted, some
from fastmlr.data._text.table import Row, header_and_rows

_MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"}
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER_LIKE = re.compile(r"\W*+\d[\d.,'\s]*+(?:[eE][-+]?\d++)?\W*+")  # also $5, 12% and 1 234,5
_DATE = re.compile(r"(\d{1,4}([-/.])\w{1,3}\2(\d\d){1,2}|\d\d?:\d\d)([\sT:].*)?")
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{0,2}[%s]\d{3}"
_UNIT, _RECORD = "\x1f", "\x1e"  # ASCII's own separators, which no cell holds


@dataclass
class _Cells:
    """The rows without quotes or padding, which pandas reads at speed."""

    path: Path
    titles: list[str]
    content: bytes
    lines: list[int]

    def frame(self, columns: list[int], dtype: type | None) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(self.content), sep=_UNIT, lineterminator=_RECORD, quoting=csv.QUOTE_NONE,
            names=range(len(self.titles)), usecols=columns, dtype=dtype, skip_blank_lines=False,
            keep_default_na=False, na_values=[] if dtype else ["", "?", "NA", "NaN", "nan"],
            low_memory=False,
        )  # fmt: skip

    def refuse(self, row: int, column: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.lines[row]}: {self.titles[column]!r} {cause}")


def read(path: Path, labels: Labels | None, like: Names | None) -> Table:
    with opened(path) as file:
        header, rows = header_and_rows(path, file)
        titles = [title for title in header.cells if title]
        check_unique(path, titles, [header.line] * len(titles))
        if like is not None:
            sources = feature_sources(path, titles, like.feature_names)
            label_columns = [x for x in Finder(titles).each(like.label_names) if x is not None]
        else:
            label_columns = _label_columns(path, header.line, titles, labels)
        cells = _collect(path, header, rows)
    if like is None:
        columns = _typed(cells, set(range(len(titles))), set(label_columns), set())
        table = to_table(columns, label_columns)
        if not table.known.all() and table.Y[table.known].all():
            warnings.warn(
                f"{path}: no label is 0, and a blank one is unknown; write 0 for a negative",
                stacklevel=3,
            )
        return table
    nominal = {column for column, level in sources if level is not None}
    fixed = {column for column, _ in sources} | set(label_columns)
    return to_table_like(_typed(cells, fixed, fixed, nominal), like)


def _label_columns(path: Path, line: int, titles: list[str], labels: Labels | None) -> list[int]:
    if labels is None:
        raise ValueError(
            f"{path} does not say which columns are labels. Give labels: names, a glob such as "
            f"tag_*, or a count. The columns are {some(titles)}"
        )
    columns = choose(path, titles, labels)
    if {titles[column] for column in columns} <= {"0", "1"} and not all(map(str.isdecimal, titles)):
        raise ValueError(f"{path}, line {line}: a file with text in it must start with a header")
    return columns


def _collect(path: Path, header: Row, rows: Iterator[Row]) -> _Cells:
    titled = [column for column, title in enumerate(header.cells) if title]
    if not titled:
        raise ValueError(f"{path}, line {header.line}: the header has no titles")
    # Blank titles at the start are those of row numbers or row names.
    untitled = [column for column in range(titled[0], titled[-1]) if not header.cells[column]]
    content, lines, end = io.BytesIO(), [], titled[-1] + 1
    for line, cells in rows:
        if len(cells) < end or any(cells[end:]) or any(cells[column] for column in untitled):
            raise ValueError(
                f"{path}, line {line}: a row must have one cell under each of the {len(titled)} "
                f"titles of line {header.line}, got {len(cells)} cells: {quoted(', '.join(cells))}"
            )
        text = _UNIT.join([cells[column] for column in titled])
        if _RECORD in text or "\0" in text or text.count(_UNIT) >= len(titled):
            raise ValueError(f"{path}, line {line}: a cell holds a control character")
        content.write((text + _RECORD).encode())
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} has no rows below its header")
    return _Cells(path, [header.cells[column] for column in titled], content.getvalue(), lines)


def _typed(cells: _Cells, wanted: set[int], required: set[int], nominal: set[int]) -> Columns:
    """Decides which columns are numbers, categories or neither. The required ones are kept."""
    values = np.full((len(cells.lines), len(cells.titles)), np.nan, np.float32)
    numeric = cells.frame(sorted(wanted), None).select_dtypes("number")
    numeric = numeric.drop(columns=list(nominal), errors="ignore")
    with np.errstate(over="ignore"):  # the infinity is refused later, with its line
        values[:, list(numeric)] = numeric.to_numpy(np.float32)
    rest = sorted(wanted - set(numeric))
    texts = {c: pd.factorize(x.to_numpy()) for c, x in cells.frame(rest, object).items()}
    decimal_comma = _has_decimal_commas(cells, [texts[x][1] for x in rest if x not in nominal])
    levels, unusable = {}, set(range(len(cells.titles))) - wanted
    for column, (codes, tokens) in texts.items():
        missing = np.array([token.lower() in _MISSING for token in tokens])
        counts = np.bincount(codes) * ~missing
        numbers = np.array([_number(token, decimal_comma) for token in tokens])
        numbers[missing] = np.nan
        number_like = np.isfinite(numbers) | _matching(_NUMBER_LIKE, tokens)
        if column not in required and 2 * counts[_matching(_DATE, tokens)].sum() > counts.sum():
            unusable.add(column)
        elif column not in nominal and 2 * counts[number_like].sum() >= counts.sum():
            if np.isinf(numbers).any():
                row = int(np.isinf(numbers)[codes].argmax())
                raise cells.refuse(row, column, _not_a_number(tokens[codes[row]]))
            values[:, column] = numbers[codes]
        elif column not in required and np.count_nonzero(counts) > max(20, len(codes) / 2):
            unusable.add(column)
        else:
            meant = list(tokens) if column in required else _merged(cells, column, tokens, counts)
            levels[column] = sorted({meant[token] for token in np.flatnonzero(counts)}) or [""]
            places = {level: place for place, level in enumerate(levels[column])}
            by_token = np.array([places.get(level, np.nan) for level in meant])
            values[:, column] = np.where(missing, np.nan, by_token)[codes]
    return Columns(cells.path, cells.titles, levels, unusable, values, cells.lines)


def _merged(cells: _Cells, column: int, tokens: np.ndarray, counts: np.ndarray) -> list[str]:
    """Each token in the most common of its spellings."""
    usual = {loose(tokens[token]): tokens[token] for token in np.argsort(counts, kind="stable")}
    meant = [usual[loose(token)] for token in tokens]
    if rare := [x for x, y, count in zip(tokens, meant, counts, strict=True) if x != y and count]:
        warnings.warn(
            f"{cells.path}: read {some(rare)} in {cells.titles[column]!r} as other spellings of "
            "its more common values; rename any that is a value of its own",
            stacklevel=5,
        )
    return meant


def _matching(pattern: re.Pattern[str], tokens: np.ndarray) -> np.ndarray:
    return np.array([pattern.fullmatch(token) is not None for token in tokens])


def _has_decimal_commas(cells: _Cells, columns: list[np.ndarray]) -> bool:
    """True if some number can only be read that way, as 0,5 can and 1,234 cannot."""
    numbers = (token for tokens in columns for token in tokens if _COMMA_DECIMAL.fullmatch(token))
    if all(re.fullmatch(_THOUSANDS % ",", number) for number in numbers):
        return False
    edge = f"[^{_UNIT}{_RECORD}]"
    if dotted := re.search(f"(?<!{edge}){_THOUSANDS % '.'}(?!{edge})".encode(), cells.content):
        before = cells.content[: dotted.start()].decode()
        column = before.rpartition(_RECORD)[2].count(_UNIT)
        raise cells.refuse(before.count(_RECORD), column, _not_a_number(dotted[0].decode()))
    return True


def _number(token: str, decimal_comma: bool) -> float:
    if decimal_comma and _COMMA_DECIMAL.fullmatch(token):
        token = token.replace(",", ".")
    if "_" in token:  # Python would read 1_2 as 12
        return math.inf
    return _TRUTH.get(token.lower(), as_number(token.replace("−", "-")))


def _not_a_number(token: str) -> str:
    if re.fullmatch(_THOUSANDS % ".,", token):
        return f"holds {token}, which may be a decimal or thousands; remove thousands separators"
    return (
        f"holds numbers, but here {quoted(token)}; write plain numbers, with no unit or thousands "
        "separator, and leave a missing one blank"
    )
