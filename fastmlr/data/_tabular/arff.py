"""ARFF with dense or sparse rows. Mulan names the labels in an XML file, and MEKA in @relation."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from fastmlr.data._tabular.columns import Columns, to_table, to_table_like
from fastmlr.data._tabular.label_choice import Labels, check_unique, choose, xml_beside
from fastmlr.data._tabular.table import Matrix, Names, Table
from fastmlr.data._text.files import Line, batches, content_lines, opened, parse_batch
from fastmlr.data._text.messages import quoted, some

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]++)\s*(.*)", re.IGNORECASE)
# A quote opens a string only at the start of a value: it's is one word.
_PIECE = re.compile(rf"(?<![^\s,{{])(?:{_QUOTED})|[,%]")
_COUNT = r"""[\s'"]-%s\s*(-?\d{1,18})\b"""
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


@dataclass
class _Header:
    relation: str = ""
    names: list[str] = field(default_factory=list)
    levels: dict[int, dict[str, int]] = field(default_factory=dict)
    unusable: set[int] = field(default_factory=set)

    def value(self, column: int, token: str) -> float:
        """A number, or a place among the levels."""
        token = token.strip()
        if token == "?" or column in self.unusable:
            return math.nan
        levels = self.levels.get(column)
        try:
            return float(_unquote(token)) if levels is None else levels[_unquote(token)]
        except (ValueError, KeyError):
            expected = "a number" if levels is None else f"one of {some(list(levels))}"
            raise ValueError(
                f"{self.names[column]!r} must be {expected} or ?, got {quoted(token)}"
            ) from None

    def entry(self, text: str) -> tuple[int, float]:
        """One `index value` of a sparse row."""
        parts = text.split(None, 1)
        if len(parts) < 2 or not parts[0].isdecimal():
            raise ValueError(f"a sparse entry must be 'index value', got {quoted(text)}")
        if (column := int(parts[0])) >= len(self.names):
            raise ValueError(f"index {column} is past the last attribute, {len(self.names) - 1}")
        return column, self.value(column, parts[1])


def read(path: Path, labels: Labels | None, like: Names | None) -> Table:
    with opened(path) as file:
        lines = content_lines(file, "%")
        header = _read_header(path, lines)
        label_columns = _label_columns(path, header, labels) if like is None else []
        blocks, numbers = [], []
        for batch in batches(lines):
            blocks.append(parse_batch(path, batch, partial(_rows, header)))
            numbers += [number for number, _ in batch]
    if not blocks:
        raise ValueError(f"{path} has no rows after @data")
    if any(map(sparse.issparse, blocks)):
        values = sparse.vstack(list(map(sparse.csr_array, blocks)), format="csr")
    else:
        values = np.concatenate(blocks)
    levels = {column: list(places) for column, places in header.levels.items()}
    columns = Columns(path, header.names, levels, header.unusable, values, numbers)
    return to_table(columns, label_columns) if like is None else to_table_like(columns, like)


def _label_columns(path: Path, header: _Header, labels: Labels | None) -> list[int]:
    if labels is None:
        labels = _declared_labels(path, header)
    if labels is None:
        raise ValueError(
            f"{path} does not say which attributes are labels: it has no ': -C n' in @relation "
            "and no XML file of its name beside it. Give labels (--labels): an XML file, names, a "
            "glob or a count"
        )
    return choose(path, header.names, labels)


def _declared_labels(path: Path, header: _Header) -> Labels | None:
    """MEKA's options follow the colon. Weka's filters append a -C of their own."""
    name, colon, options = header.relation.partition(":")
    count = re.search(_COUNT % "[Cc]", " " + options.partition("-weka.filters")[0])
    xml = xml_beside(path)
    if count and xml:
        by_count = by_xml = choose(path, header.names, int(count[1]))
        with suppress(ValueError):  # it belongs to another file
            by_xml = choose(path, header.names, xml)
        if by_xml != by_count:
            raise ValueError(
                f"{path}: its '-C {count[1]}' and {xml.name} choose different labels; give labels "
                f"(--labels) as {count[1]} or as {xml}"
            )
    if not (xml or colon):  # nothing else says, and the colon is often forgotten
        count = re.search(_COUNT % "C", name.partition("-weka.filters")[0])
    return int(count[1]) if count else xml


def _read_header(path: Path, lines: Iterator[Line]) -> _Header:
    header, numbers = _Header(), []
    for number, text in lines:
        keyword = text.split(None, 1)[0].partition("%")[0].lower()
        try:
            if keyword == "@relation":
                header.relation = text
            elif keyword == "@attribute":
                _add_attribute(header, text)
                numbers.append(number)
            elif keyword != "@data":
                raise ValueError(f"expected @relation, @attribute or @data, got {quoted(text)}")
            elif not header.names:
                raise ValueError("@data comes before any @attribute")
            elif ",".join(_split(text)).strip().lower() != "@data":
                raise ValueError("the rows must start on the line after @data")
            else:
                break
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    else:
        raise ValueError(f"{path} has no @data line")
    check_unique(path, header.names, numbers)
    return header


def _add_attribute(header: _Header, text: str) -> None:
    match = _ATTRIBUTE.fullmatch(text)
    kind = ",".join(_split(match[2])).strip() if match else ""
    if not match or not kind:
        raise ValueError(f"an attribute needs a name and a type, got {quoted(text)}")
    column = len(header.names)
    if kind.startswith("{") and kind.endswith("}"):
        levels = [_unquote(token.strip()) for token in _split(kind[1:-1]) if token.strip()]
        if not levels or len(set(levels)) < len(levels):
            raise ValueError(f"a nominal attribute needs distinct values, got {quoted(kind)}")
        header.levels[column] = {level: place for place, level in enumerate(levels)}
    elif re.match(r"(string|date)\b", kind, re.IGNORECASE):
        header.unusable.add(column)
    elif not re.match(r"(numeric|real|integer)\b", kind, re.IGNORECASE):
        raise ValueError(
            f"the type must be numeric, real, integer, {{values}}, string or date, got "
            f"{quoted(kind)}; a name with spaces needs quotes"
        )
    header.names.append(_unquote(match[1]))


def _split(text: str) -> list[str]:
    """Splits at commas and cuts off a comment, both outside quotes."""
    if "'" not in text and '"' not in text:
        return text.partition("%")[0].split(",")
    parts: list[str] = []
    start = 0
    for piece in _PIECE.finditer(text):
        if piece[0] == "%":
            return [*parts, text[start : piece.start()]]
        if piece[0] == ",":
            parts.append(text[start : piece.start()])
            start = piece.end()
    return [*parts, text[start:]]


def _unquote(token: str) -> str:
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
    return token


def _rows(header: _Header, texts: list[str]) -> Matrix:
    parse = _sparse_rows if any(text[0] == "{" for text in texts) else _dense_rows
    with np.errstate(over="ignore"):  # the infinity is refused later, with its line
        return parse(header, texts)


def _dense_tokens(header: _Header, text: str) -> list[str]:
    tokens = _split(text)
    width = len(header.names)
    if len(tokens) == 1 < width:  # Weka also takes tabs and spaces between values
        tokens = re.findall(rf"{_QUOTED}|\S+", tokens[0])
    if len(tokens) == width + 1 and not tokens[-1].strip():
        tokens.pop()
    if len(tokens) != width:
        weighted = tokens[-1].strip().startswith("{")
        hint = "; row weights are not supported" if weighted else ""
        raise ValueError(f"a row must have {width} values, got {len(tokens)}{hint}")
    return tokens


def _dense_rows(header: _Header, texts: list[str]) -> np.ndarray:
    tokens = np.array([_dense_tokens(header, text) for text in texts], object)
    values = np.empty(tokens.shape, np.float32)
    for column, cells in enumerate(tokens.T):
        if column not in header.levels:
            try:
                values[:, column] = cells
                continue
            except ValueError:
                pass  # some cell is missing, quoted or wrong
        codes, distinct = pd.factorize(cells)
        values[:, column] = np.array([header.value(column, token) for token in distinct])[codes]
    return values


def _sparse_tokens(header: _Header, text: str) -> list[str]:
    if text[0] != "{":
        return [f"{column} {token}" for column, token in enumerate(_dense_tokens(header, text))]
    tokens = _split(text[1:])
    last = tokens.pop().strip()
    if not last.endswith("}") or last.startswith("{"):
        raise ValueError("a sparse row must end at its }, and row weights are not supported")
    if last != "}":
        tokens.append(last[:-1])
    return tokens


def _sparse_rows(header: _Header, texts: list[str]) -> Matrix:
    tokens, ends = [], [0]
    for text in texts:
        tokens += _sparse_tokens(header, text)
        ends.append(len(tokens))
    # Entries such as `7 1` recur, and each distinct one is parsed once.
    codes, distinct = pd.factorize(np.array(tokens, object))
    columns, values = np.array(list(map(header.entry, distinct))).reshape(-1, 2).T
    arrays = values.astype(np.float32)[codes], columns.astype(np.int32)[codes], ends
    matrix = sparse.csr_array(arrays, (len(texts), len(header.names)))
    matrix.sum_duplicates()
    if matrix.nnz < len(tokens):
        raise ValueError("a sparse row must give each index once")
    return matrix
