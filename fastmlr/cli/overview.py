"""What `train` says of each file before it starts, so that a misreading shows at once."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import fastmlr
from fastmlr.cli import runs, saved
from fastmlr.terminal import say

_COMMONEST = 5


@contextmanager
def reading(path: Path) -> Iterator[Callable[..., None]]:
    """Yields a function with the arguments of `_lines`. The readers' warnings follow its lines."""
    lines: list[str] = []
    notes: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            yield lambda *facts: lines.extend(_lines(path, *facts))
    finally:
        if lines and not any("left out" in str(note.message) for note in notes):
            lines.append("  nothing was left out")
        lines += dict.fromkeys(f"warning: {note.message}" for note in notes)
        for line in lines if runs.leads() else []:
            say(line, stderr=True)


def images(path: Path, *arguments: Any, **options: Any) -> "fastmlr.data.ImageSet":
    """`load_images`, with its overview."""
    with reading(path) as tell:
        photos = fastmlr.data.load_images(path, *arguments, **options)
        rows = f"{len(photos):,} images such as {photos.paths[0]}"
        tell(rows, photos.class_names, photos.Y, photos.known)
    return photos


def _lines(path: Path, rows: str, names: Sequence[str], y: Any, known: Any) -> list[str]:
    """`rows` counts them in words. `y` is 0/1 [rows, labels], or each row's list of labels."""
    from fastmlr.data.messages import quoted

    if y.ndim == 1:
        uses = Counter(str(label) for row in y for label in row)
        by_label = np.array([uses[name] for name in names])
        bare = sum(not row for row in y)
    else:
        by_label, bare = y.sum(axis=0), int(np.count_nonzero(y.sum(axis=1) == 0))
    commonest = [x for x in saved.highest(by_label, _COMMONEST) if by_label[x]]
    counts = f"{by_label.sum():,} positive"
    if unknown := _count_unknown(known):
        counts += f", {y.shape[0] * len(names) - by_label.sum() - unknown:,} negative"
        counts += f" and {unknown:,} unknown"
    return [
        f"read {path}: {rows}, with {len(names):,} labels",
        f"  {counts}" + (f"; rows with no positive: {bare:,}" if bare else ""),
        "  commonest: " + ", ".join(f"{quoted(names[x])} ({by_label[x]:,})" for x in commonest),
    ]


def _count_unknown(known: Any) -> int:
    from fastmlr.labels import Known

    if known is None:
        return 0
    if isinstance(known, Known):
        return math.prod(known.shape) - known.count()
    # A mask that repeats one row, or one value, is counted without being spelled out.
    stored = known[tuple(slice(None if stride else 1) for stride in known.strides)]
    return int((stored.size - np.count_nonzero(stored)) * (known.size // stored.size))
