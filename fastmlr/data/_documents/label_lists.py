"""From what a file holds for a row's labels, such as `a;b` or `['a', 'b']`, to a list of them."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from fastmlr.data._documents.fields import Document
from fastmlr.data._tabular.label_choice import loose
from fastmlr.data._text.label_cells import split_cells, tidy_name
from fastmlr.data._text.messages import some

Labels = list[str | int] | None


def label_lists(
    path: Path, documents: list[Document], separator: str | None, known: Collection[str]
) -> list[Labels]:
    """`known` are the training data's names, which settle how a cell is split and spelled."""
    cells = {row.labels: row.line for row in reversed(documents) if isinstance(row.labels, str)}
    split = split_cells(path, cells, separator, known)
    uses = Counter(row.labels for row in documents if isinstance(row.labels, str))
    names = (name for cell, count in uses.items() for name in (split[cell] or []) * count)
    usual = _usual_spellings(path, names, known)
    split = {cell: names and [usual[name] for name in names] for cell, names in split.items()}
    return [
        _checked(f"{path}, line {line}", split[labels] if isinstance(labels, str) else labels)
        for line, _, labels in documents
    ]


def _checked(where: str, labels: Any) -> Labels:
    if labels is None:
        return None
    labels = labels if isinstance(labels, list) else [labels]
    if wrong := [label for label in labels if type(label) not in (str, int)]:
        raise ValueError(f"{where}: a label must be a name or a whole number, got {wrong[0]!r:.60}")
    if len(set(labels)) < len(labels) and set(labels) <= {0, 1, "0", "1"}:
        raise ValueError(f"{where}: list the labels that a row has, not a 0 or 1 for every label")
    tidy = (tidy_name(label) if isinstance(label, str) else label for label in labels)
    return [label for label in dict.fromkeys(tidy) if label != ""]


def _usual_spellings(path: Path, names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """People type cells, so `Cat` and `cat` are one label: the known one, or the more common."""
    counts = Counter(names)
    rare_first = [name for name, _ in reversed(counts.most_common())]
    usual = {loose(name): name for name in [*rare_first, *sorted(known if counts else ())]}
    meant = {name: name if name in known else usual[loose(name)] for name in counts}
    if rare := [name for name in counts if meant[name] != name]:
        warnings.warn(
            f"{path}: read {some(rare)} as other spellings of {some([meant[x] for x in rare])}; "
            "rename any that is a label of its own",
            stacklevel=4,
        )
    return meant
