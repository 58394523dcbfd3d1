"""Figures from logits. Ranks use the logits, as a sigmoid would tie the highest ones."""

from typing import Any

import numpy as np
from scipy.special import expit

from fastmlr._trainers.results import measure
from fastmlr.data import ImageSet


def judged(photos: ImageSet) -> np.ndarray:
    """The labels that count. Data with no negative at all is taken to list every positive."""
    return np.ones_like(photos.known) if (photos.known == photos.Y).all() else photos.known


def summarise(
    photos: ImageSet, logits: np.ndarray, threshold: float, per_class: bool = False
) -> dict[str, Any]:
    predicted = expit(logits) >= threshold
    return measure(photos.class_names, photos.Y, logits, predicted, judged(photos), per_class)
