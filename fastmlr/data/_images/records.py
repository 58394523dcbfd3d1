"""JSON: a record for each image, as in Hugging Face's metadata.jsonl, or `{file: [labels]}`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastmlr.data._images.cells import from_json, listed_classes
from fastmlr.data._images.files import is_image_name
from fastmlr.data._images.listing import Layout, Listing, name_key
from fastmlr.data._images.roles import ID_TITLES, PATH_TITLES
from fastmlr.data._text.files import (
    JSON_SUFFIXES,
    json_records,
    opened,
    plain_name,
    read_bytes,
    read_json,
)
from fastmlr.data._text.messages import quoted
from fastmlr.data._text.table import Row, TextTable

_MOST_FIELDS = 100_000_000  # rows × fields, which records of their own fields could multiply


def is_json(path: Path) -> bool:
    if plain_name(path).suffix.lower() in JSON_SUFFIXES:
        return True
    with opened(path) as file:
        return "".join(file.read(200).split()).startswith(('{"', '[{"'))


def lone_object(path: Path, layout: Layout) -> dict[str, Any] | None:
    """The file's content if that is one object, and not one image's record."""
    try:
        content = read_json(path)
    except ValueError as error:
        is_lines = plain_name(path).suffix.lower() != ".json"
        if is_lines or getattr(error.__cause__, "msg", "") == "Extra data":
            return None
        raise
    if not isinstance(content, dict):
        return None
    titles = {*PATH_TITLES, *ID_TITLES, name_key(layout.path_column or "path")}
    is_record = "annotations" not in content and any(
        isinstance(x, str) and (is_image_name(x) or name_key(key) in titles)
        for key, x in content.items()
    )
    return None if is_record else content


def read_mapping(path: Path, layout: Layout) -> Listing:
    pairs = json.loads(read_bytes(path), object_pairs_hook=tuple)  # a file may be named twice
    cells = {value: 1 for _, value in pairs if isinstance(value, str)}
    split = listed_classes(path, cells, layout)
    rows = []
    for file, value in pairs:
        items = value if isinstance(value, list) else [] if value is None else [value]
        labels = split[value] if isinstance(value, str) else from_json(f"{path}: {file!r}", items)
        rows.append((file, labels))
    return Listing.of_positives(path, rows)


def read_rows(path: Path) -> TextTable:
    """With a column for each field, and each value as a cell would hold it."""
    with opened(path) as file:
        lines = list(file)
    records = []
    for line, record in json_records(path, lines):
        if not isinstance(record, dict):
            raise ValueError(
                f'{path}, line {line}: a row must be like {{"file_name": "a.jpg", "labels": '
                f'["cat"]}}, got {quoted(json.dumps(record))}'
            )
        records.append((line, dict(_cells(record))))
    titles = list({title: None for _, record in records for title in record})
    if len(titles) * len(records) > _MOST_FIELDS:
        raise ValueError(f"{path} must have at most {_MOST_FIELDS:,} rows × fields")
    rows = [Row(line, [record.get(title, "") for title in titles]) for line, record in records]
    return TextTable(path, Row(1, titles), [], iter(rows))


def _cells(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The fields of an inner object, or of a list of them, are named like `objects.category`."""
    for name, value in record.items():
        if isinstance(value, list) and value and all(isinstance(x, dict) for x in value):
            keys = {key: None for item in value for key in item}
            value = {key: [item[key] for item in value if key in item] for key in keys}
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", _cell(x)) for key, x in value.items())
        else:
            yield name, _cell(value)


def _cell(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
