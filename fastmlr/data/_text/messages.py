"""The wording of errors and warnings about a file's content."""

import warnings
from collections.abc import Sequence
from pathlib import Path


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(quoted, names[:5])) + more


def warn_left_out(path: Path, what: str, names: Sequence[str], advice: str = "") -> None:
    if names:
        warnings.warn(f"{path}: left out {what}: {some(names)}{advice}", stacklevel=2)
