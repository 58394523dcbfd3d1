"""CSV and TSV files that have a header."""

import re
from dataclasses import replace
from pathlib import Path

from fastmlr.data._images.files import is_image_name
from fastmlr.data._images.listing import Layout, name_key
from fastmlr.data._images.roles import ID_TITLES, LABEL_TITLES, PATH_TITLES
from fastmlr.data._text.files import opened, plain_name
from fastmlr.data._text.table import Key, TextTable, read_table

_FILE_NAME = re.compile(r".+\.(?!(name|path|file|id|url)\Z)[a-z]\w{1,4}", re.IGNORECASE)


def read(path: Path, layout: Layout) -> TextTable | None:
    """None for a file with no header, which is a list."""
    titles: tuple[str, ...] = (*PATH_TITLES, *ID_TITLES, *LABEL_TITLES)
    if layout.path_column is not None:
        titles = name_key(layout.path_column), *titles
    key = Key(lambda title: name_key(title) in titles, _holds_image)
    with opened(path) as file:
        if (table := read_table(path, file, key)) is None:
            return None
        header = table.header.cells
        is_table = plain_name(path).suffix.lower() in (".csv", ".tsv") or layout.labels is not None
        if any(map(key.is_title, header)) or (is_table and not _FILE_NAME.fullmatch(header[0])):
            return replace(table, body=iter(list(table.body)))
    return None


def _holds_image(cell: str) -> bool:
    """In a list, a space and the first label may follow the name."""
    return any(map(is_image_name, cell.split()))
