"""Opening a file that may be compressed, and decoding it as lines, JSON or XML."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar
from xml.etree import ElementTree

from fastmlr.data._text.messages import quoted

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}

# What users may pass that is not lines of text, and that no reader of rows takes.
UNREAD_SUFFIXES = {
    ".xlsx", ".xls", ".ods", ".parquet", ".xml", ".npy", ".pkl", ".h5",
    ".zip", ".rar", ".7z", ".tar",
}  # fmt: skip
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_START = re.compile(r"[^\s,]")  # of the next JSON value

Line = tuple[int, str]  # its number from 1, and its text
Parsed = TypeVar("Parsed")


def plain_name(path: Path) -> Path:
    """The path without a suffix of compression."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


@contextmanager
def opened(path: Path, mode: str = "rt") -> Iterator[IO[Any]]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    with opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} must be saved as UTF-8 text: {error}") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error


def read_bytes(path: Path) -> bytes:
    with opened(path, "rb") as file:
        return bytes(file.read())


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def json_records(path: Path, lines: list[str]) -> Iterator[tuple[int, Any]]:
    """Values that follow each other, or those of one array, each with the line where it starts."""
    content, decoder = "".join(lines).rstrip(), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    if (array := re.match(r"\s*\[", content)) and content.endswith("]"):
        content, end = content[:-1], array.end()
    while value := _START.search(content, end):
        line, counted = line + content.count("\n", counted, value.start()), value.start()
        try:
            record, end = decoder.raw_decode(content, counted)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {line}: a row must be a whole JSON object "
                f"({getattr(error, 'msg', error)}), got {quoted(lines[line - 1].strip())}"
            ) from error
        yield line, record


def read_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path)
    try:
        return ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # or its encoding
        raise ValueError(f"{path} is not valid XML: {error}") from error


def read_lines(path: Path) -> list[Line]:
    with opened(path) as file:
        return list(content_lines(file, ()))


def content_lines(file: Iterable[str], comment: str | tuple[str, ...]) -> Iterator[Line]:
    """The lines that are neither blank nor comments, stripped."""
    for number, line in enumerate(file, start=1):
        if (text := line.strip()) and not text.startswith(comment):
            yield number, text


def batches(lines: Iterator[Line], characters: int = 1 << 21) -> Iterator[list[Line]]:
    """Bounds the text, and the Python objects made from it, that a reader holds at once."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line[1])
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def parse_batch(path: Path, batch: list[Line], parse: Callable[[list[str]], Parsed]) -> Parsed:
    """Parses many lines at once. If that fails, the line at fault is found by halving."""
    try:
        return parse([text for _, text in batch])
    except ValueError as error:
        if len(batch) == 1:
            raise ValueError(f"{path}, line {batch[0][0]}: {error}") from None
        failure = error
    parse_batch(path, batch[: len(batch) // 2], parse)
    parse_batch(path, batch[len(batch) // 2 :], parse)
    raise failure
