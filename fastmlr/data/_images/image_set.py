"""Photos with labels that are positive, negative or unknown."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr._core import checks
from fastmlr.data._images import arrays
from fastmlr.data._images.listing import NEGATIVE, POSITIVE, check_class_names
from fastmlr.store import PathLike


class ImageSet:
    """Images whose labels are positive, negative or unknown, as `load_images` returns them.

    The arguments become attributes of the same names, with `Y` and `known` as bool arrays. `Y` is
    false wherever `known` is, so a hidden label is gone for good.

    Args:
        paths: A file for each image.
        class_names: A name for each class. They must differ in more than letter case and spaces.
        Y: [images, classes]: 1 for a positive, 0 for a negative. Ignored where unknown.
        known: [images, classes]: 1 where the label is known, 0 where it is not.

    Example:
        >>> from fastmlr.data import ImageSet
        >>> Y, known = [[1, 1], [0, 1]], [[1, 1], [1, 0]]
        >>> photos = ImageSet(["a.jpg", "b.jpg"], ["cat", "dog"], Y, known)
        >>> photos
        ImageSet(2 images, 2 classes, 2 positive, 1 negative and 1 unknown labels)
        >>> photos.single_positive(seed=0)
        ImageSet(2 images, 2 classes, 1 positive, 0 negative and 3 unknown labels)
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
        """Builds a set from one array that codes positive, negative and unknown labels.

        Args:
            paths: A file for each image.
            class_names: A name for each class.
            labels: [images, classes], in the values of `convention`.
            convention: Positive / negative / unknown are 1 / 0 / -1 in "dualcoop", and 1 / -1 / 0
                in "cole" and "sarb". In "positives", 1 is positive and 0 is unknown.

        Returns:
            An `ImageSet` of [images, classes].

        Example:
            >>> from fastmlr.data import ImageSet
            >>> ImageSet.from_array(["a.jpg"], ["cat", "dog"], [[1, -1]], convention="cole")
            ImageSet(1 images, 2 classes, 1 positive, 1 negative and 0 unknown labels)
        """
        states = arrays.decode(labels, convention)
        positive = states == POSITIVE
        return ImageSet(paths, class_names, positive, positive | (states == NEGATIVE))

    def subset(self, rows: Any) -> "ImageSet":
        """Selects some of the images.

        Args:
            rows: A slice, a bool mask of [images], or row numbers.

        Returns:
            A new `ImageSet` of [selected images, classes].
        """
        rows = np.arange(len(self))[rows]
        paths = [self.paths[row] for row in rows]
        return ImageSet(paths, self.class_names, self.Y[rows], self.known[rows])

    def single_positive(self, *, seed: int = 0) -> "ImageSet":
        """Keeps one random positive of each image, and makes every other label unknown.

        Args:
            seed: Decides which positives are kept.

        Returns:
            A new `ImageSet` of the same [images, classes].
        """
        chosen = np.where(self.Y, self._draws(seed), -1).argmax(axis=1)
        return self._keeping(self.Y & (np.arange(self.Y.shape[1]) == chosen[:, None]))

    def keep_fraction(self, fraction: float, *, seed: int = 0) -> "ImageSet":
        """Keeps a random part of the known labels, positive or negative, and hides the rest.

        Args:
            fraction: The probability of keeping a label, above 0 and at most 1.
            seed: Decides which labels are kept.

        Returns:
            A new `ImageSet` of the same [images, classes].
        """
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
