"""What every reader of texts returns, and which of a file's fields it reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastmlr.data._tabular.label_choice import Finder
from fastmlr.data._text.messages import some, warn_left_out

TEXT_FIELD, LABEL_FIELDS = "text", ("labels", "label", "tags")
_OR_TICKS = ". For columns of 1 and 0, give their names with commas between, a glob or a count"


class Document(NamedTuple):
    line: int
    text: str
    labels: Any  # a list, a cell that is still to be split, or None where the file does not say


class Fields(NamedTuple):
    text: str
    labels: str | None


class Wanted(NamedTuple):
    """The names that each field may have, the preferred first. No labels are read without any."""

    text: Sequence[str]
    labels: Sequence[str]

    def among(self, path: Path, names: Sequence[str], kind: str) -> Fields:
        """`kind` is what the format calls a field."""

        def required(wanted: Sequence[str], argument: str, present: Sequence[str]) -> str:
            if (name := first_present(wanted, present)) is None:
                raise ValueError(
                    f"{path} has no {kind} for the {argument} named {some(wanted)}; give "
                    f"{argument} (--{argument}) as one of {some(names)}"
                    + (_OR_TICKS if (argument, kind) == ("labels", "column") else "")
                )
            return name

        text = required(self.text, "text", names)
        if not self.labels:
            return Fields(text, None)
        labels = required(self.labels, "labels", [name for name in names if name != text])
        warn_left_out(path, f"{kind}s", [name for name in names if name not in (text, labels)])
        return Fields(text, labels)


def first_present(wanted: Sequence[str], names: Sequence[str]) -> str | None:
    return next((names[place] for place in map(Finder(names), wanted) if place is not None), None)
