"""`load_text`: checks the arguments and picks the reader."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from fastmlr.data._documents import formats
from fastmlr.data._documents.fields import LABEL_FIELDS, TEXT_FIELD, Wanted, first_present
from fastmlr.data._documents.label_lists import label_lists
from fastmlr.data._text.cells import label_value
from fastmlr.data._text.files import JSON_SUFFIXES, UNREAD_SUFFIXES, opened, plain_name
from fastmlr.data._text.label_cells import check_separator
from fastmlr.store import PathLike

_OTHER_SUFFIXES = {".arff", ".npz", ".mat", *UNREAD_SUFFIXES}
_SAMPLE = 100  # the lines from which the format is judged

Reader = Callable[[Path, list[str], Wanted], formats.Read]


def load_text(
    path: PathLike,
    *,
    text: str | Sequence[str] = TEXT_FIELD,
    labels: str | Sequence[str] | None = LABEL_FIELDS,
    separator: str | None = None,
    label_names: Iterable[str] = (),
) -> tuple[pd.Series, pd.Series]:
    r"""Reads texts and their labels from a file, as `DCSPE.fit` takes them.

    The file is JSONL, CSV or TSV, or has a text on each line with fastText's `__label__NAME` for
    each label. It may be compressed as .gz, .bz2 or .xz.

    Args:
        path: The file. Its suffix picks the format or, for .txt and the like, its first lines do.
        text: The field or column of the texts. Of several names, the first that the file has.
        labels: Likewise of the labels, or None to read no labels. In a table, "a,b", a glob or a
            count such as "-6" chooses columns of 1 and 0, one for each label.
        separator: What stands between the names in a cell. By default it is the first of `;`, `|`
            and `,` that any cell holds.
        label_names: For test data, those of training. They settle how a cell is split and spelled.

    Returns:
        Two Series of [rows], named like their fields and indexed by row number from 1: the texts,
        and a list of labels for each. A row of which the file does not say has None for its list.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message gives the line and the cause.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load_text
        >>> _ = Path("news.csv").write_text("text,tags\nOil and wheat rise,oil;grain\nNo news,\n")
        >>> X, Y = load_text("news.csv")
        >>> X.tolist(), Y.tolist()
        (['Oil and wheat rise', 'No news'], [['oil', 'grain'], []])
    """
    path, wanted = Path(path), Wanted(_names("text", text), _names("labels", labels or ()))
    check_separator(separator)
    if (suffix := plain_name(path).suffix.lower()) in _OTHER_SUFFIXES:
        raise ValueError(f"{path}: text is not read from {suffix} files; save it as JSONL or CSV")
    with opened(path) as file:
        lines = list(file)
    if not any(map(str.strip, lines)):
        raise ValueError(f"{path} has no rows")
    read = _reader(path, lines[:_SAMPLE], wanted)
    fields, documents = read(path, lines, wanted)
    if not documents:
        raise ValueError(f"{path} has no rows below its header")
    lists: list[object] = [None] * len(documents)
    if wanted.labels:
        lists[:] = label_lists(path, documents, separator, set(_names("label_names", label_names)))
        if all(row is None for row in lists):
            marks = f"; mark each as {formats.MARK}NAME" if read is formats.read_lines else ""
            raise ValueError(f"{path} has no labels{marks}")
    index = pd.RangeIndex(1, len(documents) + 1)
    texts = pd.Series([document.text for document in documents], index, object, fields.text)
    return texts, pd.Series(lists, index, object, fields.labels)


def holds_text(path: Path, labels: str | None) -> bool:
    """Whether a training file is for `load_text`, if no text column was named.

    A table with a column `text` is not, where `labels` chooses columns of 0 and 1.
    """
    if plain_name(path).suffix.lower() in _OTHER_SUFFIXES:
        return False
    with opened(path) as file:
        start = list(islice(file, _SAMPLE))
    wanted = Wanted([TEXT_FIELD], [])
    if _reader(path, start, wanted) is formats.read_json or _has_marks(start):
        return True
    table = formats.table_with_text(path, start, wanted)
    if table is None or labels is None:
        return table is not None
    if (title := first_present([labels], table.header.cells)) is None:
        return False
    column = table.header.cells.index(title)
    values = (label_value(cells[column]) for _, cells in table.sample if column < len(cells))
    return any(abs(value) > 1 for value in values)  # a name reads as infinity


def _reader(path: Path, start: list[str], wanted: Wanted) -> Reader:
    suffix = plain_name(path).suffix.lower()
    first = next((line.strip() for line in start if line.strip()), "")
    if suffix in JSON_SUFFIXES or first.startswith(('{"', '{ "')):
        return formats.read_json
    if first.startswith(formats.MARK):
        return formats.read_lines
    has_header = not _has_marks(start) and formats.table_with_text(path, [first], wanted)
    is_table = suffix in (".csv", ".tsv") or has_header
    return formats.read_delimited if is_table else formats.read_lines


def _has_marks(lines: list[str]) -> bool:
    """Whether most lines have fastText's labels. One in a cell of a table does not count."""
    return 2 * sum(formats.MARK in line for line in lines) > sum(bool(x.strip()) for x in lines)


def _names(argument: str, value: Iterable[str]) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a name or a list of names, got {value!r:.60}")
    return list(map(str, names))
