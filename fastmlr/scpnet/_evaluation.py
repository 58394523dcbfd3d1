"""Figures from logits. Ranks use the logits, as a sigmoid would tie the highest ones."""

from typing import Any

import numpy as np
from scipy.special import expit

from fastmlr._evaluation import overall, per_label
from fastmlr.data import ImageSet


def judged(photos: ImageSet) -> np.ndarray:
    """The labels that count. Data with no negative at all is taken to list every positive."""
    return np.ones_like(photos.known) if (photos.known == photos.Y).all() else photos.known


def summarise(
    photos: ImageSet, logits: np.ndarray, threshold: float, per_class: bool = False
) -> dict[str, Any]:
    arrays = photos.Y, logits, expit(logits) >= threshold, judged(photos)
    classes = {"per_class": per_label(photos.class_names, *arrays)} if per_class else {}
    return overall(*arrays) | classes
