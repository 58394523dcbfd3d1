"""Label arrays, and `.npz` files that hold `paths`, `labels` and perhaps `classes`."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr.data._images.listing import NEGATIVE, POSITIVE, UNKNOWN, UNLISTED, Listing
from fastmlr.data._text.messages import warn_left_out

_ZERO_IS_UNKNOWN = {1: POSITIVE, -1: NEGATIVE, 0: UNKNOWN}
_CONVENTIONS = {
    "dualcoop": {1: POSITIVE, 0: NEGATIVE, -1: UNKNOWN},
    "cole": _ZERO_IS_UNKNOWN,
    "sarb": _ZERO_IS_UNKNOWN,
    "positives": {1: POSITIVE, 0: UNLISTED},
}
CONVENTION_CHOICES = (
    "'dualcoop' (1 positive, 0 negative, -1 unknown, as in CheXpert), 'cole' or 'sarb' "
    "(1 positive, -1 negative, 0 unknown, as in CelebA) or 'positives' (1 positive, 0 unlisted)"
)


def meanings_in(convention: str | None) -> dict[int, int]:
    """The state that each value stands for."""
    if convention not in _CONVENTIONS:
        raise ValueError(
            f"convention must say what the values mean: {CONVENTION_CHOICES}, got {convention!r}"
        )
    return _CONVENTIONS[convention]


def decode(labels: Any, convention: str | None) -> np.ndarray:
    meanings, labels = meanings_in(convention), np.asarray(labels)
    wrong = labels[~np.isin(labels, list(meanings))]
    if wrong.size:
        raise ValueError(f"labels must be among {list(meanings)} in {convention!r}, got {wrong[0]}")
    return np.select([labels == x for x in meanings], list(meanings.values())).astype(np.int8)


def read(path: Path, convention: str | None) -> Listing:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} must be an archive from numpy.savez, with paths and labels")
    with np.load(path) as arrays:
        if not {"paths", "labels"} <= set(arrays):
            raise ValueError(f"{path} must hold the arrays paths and labels, got {list(arrays)}")
        files, states = arrays["paths"].astype(str), decode(arrays["labels"], convention)
        names = arrays["classes"].astype(str) if "classes" in arrays else None
        warn_left_out(path, "arrays", sorted(set(arrays) - {"paths", "labels", "classes"}))
    columns = np.arange(states.shape[-1] if states.ndim else 0) if names is None else names
    if states.ndim != 2 or states.shape != files.shape + columns.shape:
        raise ValueError(
            f"{path}: labels must have a row per path and a column per class, "
            f"{files.shape + columns.shape}, got {states.shape}"
        )
    return Listing(files.tolist(), [*columns.tolist()], states, declares_classes=True)
