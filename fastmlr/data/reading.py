"""One reading of one file: what the caller says of it, and what the readers have to tell."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fastmlr.data.files import PathLike
from fastmlr.data.messages import ReadWarning, some
from fastmlr.data.names import Choice
from fastmlr.data.schema import Schema

KINDS = ("table", "text", "images")


class FirstOf(tuple[str, ...]):
    """Titles that one column may have, the preferred first."""


@dataclass
class Reading:
    """The fields up to `id_column` are the arguments of `load`, once they are checked."""

    path: Path
    kinds: tuple[str, ...]
    like: Schema | None = None
    labelled: bool | str = True
    text: Sequence[str] = ()  # the titles that it may have
    labels: Choice | None = None
    separator: str | None = None
    categories: Choice | None = None
    classes: Sequence[str] | None = None
    unlisted: str | None = None
    images: PathLike | None = None
    convention: str | None = None
    path_column: str | None = None
    id_column: str | None = None
    keeps_rows: bool = False  # those whose labels are not given
    needs_labels: bool = True
    new_labels: Literal["keep", "leave out", "refuse"] = "keep"  # those that `label_names` lacks
    notes: list[str] = field(default_factory=list)

    @property
    def only_images(self) -> bool:
        return self.kinds == ("images",)

    @property
    def label_names(self) -> Sequence[str]:
        """Those that are known beforehand."""
        return self.classes or (self.like.label_names if self.like else ())

    @property
    def text_titles(self) -> Sequence[str]:
        trained = self.trained("text_field")
        return self.text or list(dict.fromkeys([trained or "text", "text"]))

    def trained(self, name: str) -> str | None:
        return getattr(self.like, name, None)

    def note(self, text: str) -> None:
        if (note := f"{self.path}: {text}") not in self.notes:
            self.notes.append(note)

    def left_out(self, what: str, names: Sequence[str], advice: str = "") -> None:
        if names:
            self.note(f"left out {what}: {some(names)}{advice}")

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, ReadWarning, stacklevel=4)
