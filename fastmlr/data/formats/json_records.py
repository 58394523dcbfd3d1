"""JSONL or a JSON array, with an object for each row; or, for images, `{file: [labels]}`."""

import json
from pathlib import Path
from typing import Any

from fastmlr.data.columns import Column, flattened
from fastmlr.data.files import JSON_SUFFIXES, Source
from fastmlr.data.frame import Frame
from fastmlr.data.image_paths import is_image_name
from fastmlr.data.messages import quoted
from fastmlr.data.reading import IMAGE_ID_TITLES, PATH_TITLES, Reading
from fastmlr.labels import name_key

KINDS = ("table", "text", "images")
_MOST_CELLS = 100_000_000  # rows × fields, which records of their own fields could multiply


def recognises(source: Source, reading: Reading) -> bool:
    return source.suffix in JSON_SUFFIXES or bool(source.records)


def read(source: Source, reading: Reading) -> Frame:
    records, whole = source.records, source.first_record if len(source.records) == 1 else {}
    values = list(whole.values())
    if (
        values
        and all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values)
        and all(map(str.isdecimal, values[0]))
    ):
        rows = [
            {title: x[row] for title, x in whole.items()} for row in values[0]
        ]  # pandas' default
        return frame_of_records(source.path, list(enumerate(rows, 1)), "row")
    titles = {*PATH_TITLES, *IMAGE_ID_TITLES, name_key(reading.path_column or "path")}
    names_one = any(
        isinstance(x, str) and (is_image_name(x) or name_key(key) in titles)
        for key, x in whole.items()
    )
    inner = [x for x in values if isinstance(x, list) and x and all(isinstance(y, dict) for y in x)]
    if (
        len(inner) == 1
        and not any(map(is_image_name, whole))
        and not names_one
        and "text" not in whole
    ):
        return frame_of_records(source.path, list(enumerate(inner[0], 1)), "row")  # {"data": [...]}
    if whole and reading.only_images and not names_one:
        pairs = json.loads(source.content.read_bytes(), object_pairs_hook=tuple)  # names may repeat
        labels = [dict(x) if isinstance(x, tuple) else x for _, x in pairs]
        return Frame.of_lists(source.path, [file for file, _ in pairs], labels)
    return frame_of_records(source.path, records, "line")


def frame_of_records(path: Path, records: list[tuple[int, Any]], unit: str) -> Frame:
    for line, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{path}, {unit} {line}: a row must be like {{"text": "…", "labels": ["a", "b"]}}, '
                f"got {quoted(json.dumps(record))}"
            )
    titles = list({title: None for _, record in records for title in record})
    if len(titles) * len(records) > _MOST_CELLS:
        raise ValueError(f"{path} must have at most {_MOST_CELLS:,} rows × fields")
    columns: list[Column] = []
    for title in titles:
        absent = next((row for row, (_, x) in enumerate(records) if title not in x), None)
        columns += flattened(Column(title, [x.get(title) for _, x in records], None, absent))
    lines = [line for line, _ in records]
    if len(lines) > 1 and lines[0] == lines[-1]:  # an array on one line
        return Frame(path, range(1, len(lines) + 1), columns, "row")
    return Frame(path, lines, columns, unit)
