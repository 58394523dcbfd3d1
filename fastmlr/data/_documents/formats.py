"""JSON records, tables and fastText's lines, each as a list of documents."""

import json
import math
import re
from pathlib import Path

from fastmlr.data._documents.fields import TEXT_FIELD, Document, Fields, Wanted, first_present
from fastmlr.data._tabular.label_choice import check_unique, choose
from fastmlr.data._text.cells import label_value
from fastmlr.data._text.files import content_lines, json_records
from fastmlr.data._text.messages import quoted, warn_left_out
from fastmlr.data._text.table import Key, TextTable, read_table

MARK = "__label__"
_MARKED = re.compile(rf"{MARK}((?:(?!{MARK})\S)*)")

Read = tuple[Fields, list[Document]]


def read_json(path: Path, lines: list[str], wanted: Wanted) -> Read:
    records = list(json_records(path, lines))
    for line, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{path}, line {line}: a row must be like {{"text": "…", "labels": ["a", "b"]}}, '
                f"got {quoted(json.dumps(record))}"
            )
    fields = wanted.among(path, list({key: 0 for _, row in records for key in row}), "field")
    documents = []
    for line, record in records:
        if not isinstance(text := record.get(fields.text, ...), (str, type(None))):
            found = "no such field" if text is ... else quoted(json.dumps(text))
            raise ValueError(f"{path}, line {line}: {fields.text!r} must be a string, got {found}")
        documents.append(Document(line, text or "", record.get(fields.labels)))
    return fields, documents


def read_lines(path: Path, lines: list[str], wanted: Wanted) -> Read:
    """A text on each line, with `__label__NAME` anywhere in it for each of its labels."""
    documents = []
    for line, text in content_lines(lines, ()):
        names = [name.rstrip(",;") for name in _MARKED.findall(text)]
        if wanted.labels and not all(names):
            raise ValueError(f"{path}, line {line}: a name must follow {MARK}, with no space")
        documents.append(Document(line, _MARKED.sub("", text).strip(), names or None))
    return Fields(TEXT_FIELD, "labels" if wanted.labels else None), documents


def table_with_text(path: Path, lines: list[str], wanted: Wanted) -> TextTable | None:
    """The table whose header has a text's title beside another. Prose can hold any separator, so
    that title, and not the rows' widths, shows which one the file uses.
    """
    key = Key(lambda title: first_present(wanted.text, [title]) is not None, lambda cell: False)
    return read_table(path, iter(lines), key)


def read_delimited(path: Path, lines: list[str], wanted: Wanted) -> Read:
    table = table_with_text(path, lines, wanted) or read_table(path, iter(lines))
    if table is None:
        raise ValueError(f"{path} has no rows")
    header = table.header.cells
    titles = [title for title in header if title]
    check_unique(path, titles, [table.header.line] * len(titles))
    ticked = _ticked_titles(path, titles, wanted)
    fields = (wanted._replace(labels=()) if ticked else wanted).among(path, titles, "column")
    text, labels = (None if name is None else header.index(name) for name in fields)
    assert text is not None
    columns = {title: header.index(title) for title in ticked if title != fields.text}
    if ticked:
        warn_left_out(path, "columns", [x for x in titles if x not in (fields.text, *ticked)])
        fields = fields._replace(labels=wanted.labels[0])
    documents = []
    for line, cells in table.rows():
        if "\t" in cells[text] and "\n" in cells[text] and "\t" in lines[table.header.line - 1]:
            raise ValueError(
                f"{path}, line {line}: a quote at the start of this text swallows the next rows; "
                'put the text in quotes, and write its own as ""'
            )
        listed = _ticks(f"{path}, line {line}", cells, columns) if ticked else None
        documents.append(Document(line, cells[text], listed if labels is None else cells[labels]))
    return fields, documents


def _ticked_titles(path: Path, titles: list[str], wanted: Wanted) -> list[str]:
    """The columns of 1 and 0, if the labels are given as several names, a glob or a count."""
    if not wanted.labels or first_present(wanted.labels, titles) is not None:
        return []
    if not re.search(r"[,*?]|\A-?\d+\Z", wanted.labels[0]):
        return []
    return [titles[column] for column in choose(path, titles, wanted.labels[0])]


def _ticks(where: str, cells: list[str], columns: dict[str, int]) -> list[str] | None:
    """None for a row whose labels are all missing."""
    values = {title: label_value(cells[column]) for title, column in columns.items()}
    if all(map(math.isnan, values.values())):
        return None
    if wrong := [title for title, value in values.items() if value not in (0, 1)]:
        raise ValueError(
            f"{where}: {wrong[0]!r} must be 1 or 0, got {quoted(cells[columns[wrong[0]]])}; leave "
            "all of a row's labels blank if they are not known"
        )
    return [title for title, value in values.items() if value]
