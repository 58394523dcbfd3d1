"""Photos with labels that are positive, negative or unknown."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr._core import checks
from fastmlr._core.storage import PathLike
from fastmlr.data._images import arrays
from fastmlr.data._images.listing import NEGATIVE, POSITIVE, check_class_names


class ImageSet:
    """`paths`, `class_names`, and two boolean arrays of [images, classes]: `Y` and `known`.

    `Y` is false wherever `known` is, so a hidden label is gone for good.
    """

    __module__ = "fastmlr.data"

    def __init__(
        self, paths: Iterable[PathLike], class_names: Iterable[str], Y: Any, known: Any
    ) -> None:
        self.paths = [Path(path) for path in paths]
        self.class_names = check_class_names(class_names)
        if not self.paths:
            raise ValueError("paths must name at least one image, got none")
        self.known = self._mask("known", known, True)
        self.Y = self._mask("Y", Y, self.known)

    def _mask(self, name: str, values: Any, where: Any) -> np.ndarray:
        array, shape = np.asarray(values), (len(self.paths), len(self.class_names))
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, images × classes, got {array.shape}")
        wrong = array[where & (array != 0) & (array != 1)]
        if wrong.size:
            raise ValueError(f"{name} must hold only 0 and 1, got {wrong[0]}")
        return np.asarray(where & (array == 1))

    @staticmethod
    def from_array(
        paths: Iterable[PathLike], class_names: Iterable[str], labels: Any, *, convention: str
    ) -> "ImageSet":
        """From `labels` of [images, classes], whose values `convention` explains.

        Positive / negative / unknown are 1 / 0 / −1 in "dualcoop", and 1 / −1 / 0 in "cole" and
        "sarb". In "positives", 1 is positive and 0 is unknown.
        """
        states = arrays.decode(labels, convention)
        positive = states == POSITIVE
        return ImageSet(paths, class_names, positive, positive | (states == NEGATIVE))

    def subset(self, rows: Any) -> "ImageSet":
        """The images that a slice, a mask or an array of row numbers selects."""
        rows = np.arange(len(self))[rows]
        paths = [self.paths[row] for row in rows]
        return ImageSet(paths, self.class_names, self.Y[rows], self.known[rows])

    def single_positive(self, *, seed: int = 0) -> "ImageSet":
        """Keeps one random positive of each image, and makes every other label unknown."""
        chosen = np.where(self.Y, self._draws(seed), -1).argmax(axis=1)
        return self._keeping(self.Y & (np.arange(self.Y.shape[1]) == chosen[:, None]))

    def keep_fraction(self, fraction: float, *, seed: int = 0) -> "ImageSet":
        """Keeps each known label, positive or negative, with this probability."""
        if checks.positive("fraction", fraction) > 1:
            raise ValueError(f"fraction must be at most 1, got {fraction}")
        return self._keeping(self.known & (self._draws(seed) < fraction))

    def _draws(self, seed: int) -> np.ndarray:
        return np.random.default_rng(checks.integer("seed", seed, 0)).random(self.Y.shape)

    def _keeping(self, known: np.ndarray) -> "ImageSet":
        return ImageSet(self.paths, self.class_names, self.Y, known)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        positives, known = int(self.Y.sum()), int(self.known.sum())
        return (
            f"ImageSet({len(self)} images, {len(self.class_names)} classes, {positives} positive, "
            f"{known - positives} negative and {self.Y.size - known} unknown labels)"
        )
