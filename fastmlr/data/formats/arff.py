"""ARFF with dense or sparse rows. Mulan names the labels in an XML file, and MEKA in @relation."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from fastmlr.data.columns import Column, titled
from fastmlr.data.files import Line, Source, batches, content_lines, parse_batch, plain_name
from fastmlr.data.frame import Coded, Frame
from fastmlr.data.id_roles import has_id_title
from fastmlr.data.matrices import Matrix, dense
from fastmlr.data.messages import quoted, some
from fastmlr.data.names import choose, is_xml
from fastmlr.data.reading import Reading

KINDS = ("table",)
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
    texts: dict[int, dict[str, int]] = field(
        default_factory=dict
    )  # strings and dates, as they come

    def value(self, column: int, token: str) -> float:
        """A number, or a place among the levels."""
        token = token.strip()
        if token == "?":
            return math.nan
        if (texts := self.texts.get(column)) is not None:
            return texts.setdefault(_unquote(token), len(texts))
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


def recognises(source: Source, reading: Reading) -> bool:
    if source.suffix in (".arff", ".csv", ".tsv"):
        return source.suffix == ".arff"
    first = next(content_lines(source.head, ("#", "%")), (0, ""))[1]
    return first.lower().startswith(("@relation", "@attribute", "@data"))


def read(source: Source, reading: Reading) -> Frame:
    path, lines = source.path, content_lines(source.lines(), "%")
    header, declared = _read_header(path, lines), []
    if reading.categories is not None:
        raise ValueError(f"{path} declares its categories itself, so categories must not be given")
    try:
        declared = _declared_labels(path, header)
    except ValueError:
        if reading.labelled and reading.labels is None and reading.like is None:
            raise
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
    coded = Coded(header.names, values, levels, set(header.texts))
    columns = _columns(header, values, reading)
    labels = [columns[column] for column in declared]
    return Frame(path, numbers, columns, kind="table", label_columns=labels, coded=coded)


def _columns(header: _Header, values: Matrix, reading: Reading) -> list[Column]:
    """Only those that may be ids are given their cells."""
    columns, start = [Column(name, []) for name in header.names], np.sort(dense(values[:5]), axis=0)
    start = np.where(np.isfinite(start), start, np.nan)  # an infinity is refused later, by its line
    may_count = ((start % 1 == 0) & (np.diff(start, axis=0, prepend=-1) > 0)).sum(axis=0) == 5
    given = titled(columns, reading.id_column, reading.trained("id_field"))
    for place, column in enumerate(columns):
        words = header.levels.get(place, header.texts.get(place))
        if words is None and (may_count[place] or has_id_title(column) or column in given):
            cells = dense(values[:, [place]]).ravel()
            column.values = cells if (cells % 1 != 0).any() else cells.astype(np.int64)
        elif words and (column in given or (len(words) > 2 and has_id_title(column))):
            codes = np.nan_to_num(dense(values[:, [place]]).ravel(), nan=-1).astype(int)
            column.values = np.array([*words, None], object)[codes].tolist()
    return columns


def _declared_labels(path: Path, header: _Header) -> list[int]:
    """MEKA's options follow the colon. Weka's filters add a -C of their own, or leave it stale."""
    name, colon, options = header.relation.partition(":")
    count = re.search(_COUNT % "[Cc]", " " + options.partition("-weka.filters")[0])
    if not (
        (xml := _xml_beside(path)) or colon
    ):  # nothing else says, and the colon is often forgotten
        count = re.search(_COUNT % "C", name.partition("-weka.filters")[0])
    if not count:
        if not xml:
            raise ValueError(
                f"{path} does not say which attributes are labels: it has no ': -C n' in @relation "
                "and no XML file of its name beside it. Give labels (--labels): an XML file, "
                "names, a glob or a count"
            )
        return choose(path, header.names, xml)
    by_xml = None
    with suppress(ValueError):  # it belongs to another file
        by_xml = xml and choose(path, header.names, xml)
    if by_xml and ("weka.filters" in header.relation or abs(int(count[1])) >= len(header.names)):
        return by_xml
    by_count = choose(path, header.names, int(count[1]))
    if xml and by_xml and by_xml != by_count:
        raise ValueError(
            f"{path}: {xml.name} and its '-C {count[1]}' choose different labels; give labels "
            f"(--labels) as {xml} or as {count[1]}"
        )
    return by_count


def _xml_beside(path: Path) -> Path | None:
    """The XML file whose name is the longest start of this one's: a.xml for a-train.arff."""
    stem = plain_name(path).stem.lower()
    found = {plain_name(xml).stem.lower(): xml for xml in path.parent.iterdir() if is_xml(xml)}
    starts = [name for name in found if stem.startswith(name)]
    return found[max(starts, key=len)] if starts else None


def _read_header(path: Path, lines: Iterator[Line]) -> _Header:
    header, seen = _Header(), set()
    for number, text in lines:
        keyword = text.split(None, 1)[0].partition("%")[0].lower()
        try:
            if keyword == "@relation":
                header.relation = text
            elif keyword == "@attribute":
                _add_attribute(header, text)
                if header.names[-1] in seen:
                    raise ValueError(f"two columns are named {quoted(header.names[-1])}")
                seen.add(header.names[-1])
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
        header.texts[column] = {}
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


def _factorised(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    return pd.factorize(tokens)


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
        if column not in header.levels and column not in header.texts:
            try:
                values[:, column] = cells
                continue
            except ValueError:
                pass  # some cell is missing, quoted or wrong
        codes, distinct = _factorised(cells)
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
    codes, distinct = _factorised(np.array(tokens, object))
    columns, values = np.array(list(map(header.entry, distinct))).reshape(-1, 2).T
    arrays = values.astype(np.float32)[codes], columns.astype(np.int32)[codes], ends
    matrix = sparse.csr_array(arrays, (len(texts), len(header.names)))
    matrix.sum_duplicates()
    if matrix.nnz < len(tokens):
        raise ValueError("a sparse row must give each index once")
    return matrix
