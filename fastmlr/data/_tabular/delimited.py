"""CSV and TSV: a column for each feature and each label."""

import csv
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fastmlr.data._tabular.columns import (
    Columns,
    feature_sources,
    to_table,
    to_table_like,
)
from fastmlr.data._tabular.label_choice import Finder, Labels, check_unique, choose, loose
from fastmlr.data._tabular.table import Names, Table
from fastmlr.data._text.cells import MISSING, cell_number, label_value
from fastmlr.data._text.files import opened
from fastmlr.data._text.messages import quoted, some
from fastmlr.data._text.table import TextTable, are_values, read_table

_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER_LIKE = re.compile(r"\W*+\d[\d.,'\s]*+(?:[eE][-+]?\d++)?\W*+")  # also $5, 12% and 1 234,5
_QUANTITY = re.compile(r"[-+]?\d++(?:[.,]\d++)?\s*+[^\d\s.,+-]{1,8}")  # 1.5 kg, but also 3rd
_DATE = re.compile(
    r"(\d{1,4}([-/.])\w{1,3}\2(\d\d){1,2}|\d\d?:\d\d"  # 2024-01-31, 31/Jan/24 or 12:30
    r"|(\d\d? [^\W\d]{3,9}|[^\W\d]{3,9} \d\d?,) \d{4})([\sT:].*)?"  # 31 Jan 2024 or Jan 31, 2024
)
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{0,2}[%s]\d{3}"
_OR_CATEGORIES = ". If its values are categories, name it in categories (--categories)"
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


def read(path: Path, labels: Labels | None, like: Names | None, categories: Labels | None) -> Table:
    with opened(path) as file:
        if (text := read_table(path, file)) is None:
            raise ValueError(f"{path} has no rows")
        titles = [title for title in text.header.cells if title]
        check_unique(path, titles, [text.header.line] * len(titles))
        if like is not None:
            sources = feature_sources(path, titles, like.feature_names)
            label_columns = [x for x in Finder(titles).each(like.label_names) if x is not None]
        else:
            label_columns = _label_columns(text, titles, labels)
        nominal = [] if categories is None else choose(path, titles, categories, "categories")
        cells = _collect(text)
    if like is not None:
        return to_table_like(_typed(cells, set(label_columns), sources, []), like)
    table = to_table(_typed(cells, set(label_columns), None, nominal), label_columns)
    if titles[-1].isdecimal() and table.known.any() and not table.known[:, -1].any():
        warnings.warn(
            f"{path}: label {table.label_names[-1]!r} has no value; if each row ends with a "
            "separator, remove it",
            stacklevel=3,
        )
    if not table.known.all() and table.Y[table.known].all():
        warnings.warn(
            f"{path}: no label is 0, and a blank one is unknown; write 0 for a negative",
            stacklevel=3,
        )
    return table


def _label_columns(text: TextTable, titles: list[str], labels: Labels | None) -> list[int]:
    path, (line, header) = text.path, text.header
    if labels is None:
        raise ValueError(
            f"{path} does not say which columns are labels. Give labels (--labels): names, a glob "
            f"such as tag_*, or a count. The columns are {some(titles)}. To train on a column of "
            "text, name it with --text"
        )
    columns = choose(path, titles, labels)
    # Labels titled 1 or yes belong to a first row of data, but a lone y may well be a title.
    names = [titles[column] for column in columns]
    if (
        not _gives_titles(labels, names)
        and names not in (["y"], ["Y"])
        and all(label_value(name) in (-1, 0, 1) or name == "?" for name in names)
        and are_values(header, text.sample, map(header.index, names))
        and not all(map(str.isdecimal, titles))
    ):
        spelled = ",".join(names) + ("," if names in (["0"], ["1"], ["-1"]) else "")  # not a count
        raise ValueError(
            f"{path}, line {line}: a file with text in it must start with a header, but here the "
            f"labels' titles look like their values: {some(names)}. Add a header or, if this is "
            f"one, give labels (--labels) by name, as {quoted(spelled)}"
        )
    return columns


def _gives_titles(labels: Labels, titles: list[str]) -> bool:
    """Whether the user spelled these out, and so vouches for the header. A number is a count."""
    if isinstance(labels, str) and not labels.strip().removeprefix("-").isdecimal():
        labels = labels.split(",")
    return isinstance(labels, list) and {*map(loose, titles)} <= {*map(loose, labels)}


def _collect(text: TextTable) -> _Cells:
    path, header = text.path, text.header.cells
    titled = [column for column, title in enumerate(header) if title]
    content, lines = io.BytesIO(), []
    for line, cells in text.rows():
        joined = _UNIT.join([cells[column] for column in titled])
        if _RECORD in joined or "\0" in joined or joined.count(_UNIT) >= len(titled):
            raise ValueError(f"{path}, line {line}: a cell holds a control character")
        content.write((joined + _RECORD).encode())
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} has no rows below its header")
    return _Cells(path, [header[column] for column in titled], content.getvalue(), lines)


def _typed(
    cells: _Cells,
    labels: set[int],
    trained: list[tuple[int, str | None]] | None,
    categories: list[int],
) -> Columns:
    """Decides which columns are numbers, categories or neither.

    `trained` is the column and level of each feature of the training data, if this is test data.
    Only those and the labels are then read, and none of them is left out.
    """
    nominal = {column for column, level in trained or () if level is not None}.union(categories)
    required = labels | nominal | {column for column, _ in trained or ()}
    wanted = set(range(len(cells.titles))) if trained is None else required
    values = np.full((len(cells.lines), len(cells.titles)), np.nan, np.float32)
    numeric = cells.frame(sorted(wanted), None).select_dtypes("number")
    numeric = numeric.drop(columns=list(nominal), errors="ignore")
    with np.errstate(over="ignore"):  # the infinity is refused later, with its line
        values[:, list(numeric)] = numeric.to_numpy(np.float32)
    rest = sorted(wanted - set(numeric))
    texts = {c: pd.factorize(x.to_numpy()) for c, x in cells.frame(rest, object).items()}
    decimal_comma = _has_decimal_commas(cells, [texts[x][1] for x in rest if x not in nominal])
    as_levels = nominal | labels  # a label's levels get their meaning later, as in ARFF
    levels, unusable = {}, set()
    for column, (codes, tokens) in texts.items():
        missing = np.array([token.lower() in MISSING for token in tokens])
        counts = np.bincount(codes) * ~missing
        numbers = np.array([_number(token, decimal_comma) for token in tokens])
        number_like = np.isfinite(numbers) | _matching(_NUMBER_LIKE, tokens)
        if column not in required and _mostly(_DATE, tokens, counts):
            unusable.add(column)
        elif column not in as_levels and 2 * counts[number_like].sum() >= counts.sum():
            if np.isinf(numbers).any():
                row = int(np.isinf(numbers)[codes].argmax())
                token = tokens[codes[row]]
                is_number = trained or re.fullmatch(r"[-+\d.,\s]+", token)
                advice = "" if is_number else _OR_CATEGORIES
                raise cells.refuse(row, column, _not_a_number(token) + advice)
            values[:, column] = numbers[codes]
        elif column not in required and np.count_nonzero(counts) > max(20, len(codes) / 2):
            unusable.add(column)
        else:
            meant = list(tokens)
            if column not in required:
                _refuse_quantities(cells, column, codes, tokens, counts)
            if trained is None and column not in labels:
                meant = _merged(cells, column, tokens, counts)
            levels[column] = sorted({meant[token] for token in np.flatnonzero(counts)}) or [""]
            places = {level: place for place, level in enumerate(levels[column])}
            by_token = np.array([places.get(level, np.nan) for level in meant])
            values[:, column] = np.where(missing, np.nan, by_token)[codes]
    return Columns(cells.path, cells.titles, levels, unusable, values, cells.lines)


def _refuse_quantities(
    cells: _Cells, column: int, codes: np.ndarray, tokens: np.ndarray, counts: np.ndarray
) -> None:
    """Numbers with units are no categories. A space or a decimal tells them from 1st and 4G."""
    if _mostly(_QUANTITY, tokens, counts):
        plain = _matching(_QUANTITY, tokens) & ~_matching(re.compile(r"\w+"), tokens)
        if plain.any():
            row = int(plain[codes].argmax())
            cause = _not_a_number(tokens[codes[row]])
            raise cells.refuse(row, column, cause + _OR_CATEGORIES)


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


def _mostly(pattern: re.Pattern[str], tokens: np.ndarray, counts: np.ndarray) -> bool:
    return bool(2 * counts[_matching(pattern, tokens)].sum() > counts.sum())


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
    return _TRUTH.get(token.lower(), cell_number(token, decimal_comma))


def _not_a_number(token: str) -> str:
    if re.fullmatch(_THOUSANDS % ".,", token):
        return f"holds {token}, which may be a decimal or thousands; remove thousands separators"
    return (
        f"holds numbers, but here {quoted(token)}; write plain numbers, with no unit or thousands "
        "separator, and leave a missing one blank"
    )
