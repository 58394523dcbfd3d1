"""The label prior Ā: from the class names or the labels, uniform, or from a given matrix."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmlr import LabelGraph, cooccurrence_prior, topk_prior
from fastmlr.data import ImageSet
from fastmlr.scpnet._setting_groups import GraphSettings


def given_similarity(prior: Any, classes: int) -> Tensor | None:
    """The setting `prior` as [classes, classes], or None if names or labels give it."""
    if isinstance(prior, str):
        if prior in ("names", "uniform", "cooccurrence"):
            return torch.ones(classes, classes) if prior == "uniform" else None
        if Path(prior).suffix.lower() != ".npy":
            raise ValueError(
                f"prior must be names, uniform, cooccurrence, a matrix or a .npy, got {prior!r}"
            )
        prior = np.lib.format.open_memmap(prior, mode="r")
    matrix = prior.detach().cpu() if isinstance(prior, Tensor) else torch.tensor(np.array(prior))
    if matrix.shape != (classes, classes):
        raise ValueError(
            f"prior must have shape [{classes}, {classes}] to match the classes, "
            f"got {list(matrix.shape)}"
        )
    if not matrix.isfinite().all():
        raise ValueError("prior must hold finite numbers, got NaN or infinity")
    return matrix.float()


def counted_prior(settings: GraphSettings, photos: ImageSet) -> LabelGraph:
    if photos.Y.sum(1).max() < 2:
        warnings.warn(
            "no photo has two labels, so prior=cooccurrence gives no class a neighbour",
            stacklevel=5,
        )
    return cooccurrence_prior(photos.Y, settings.k, s=settings.s)


def build_prior(
    settings: GraphSettings, similarity: Tensor | LabelGraph | None, name_features: Tensor
) -> LabelGraph:
    if isinstance(similarity, LabelGraph):
        return similarity
    if similarity is None:
        centre = name_features.mean(0) if settings.center_prior else 0
        return topk_prior(name_features - centre, settings.k, s=settings.s)
    # Among equals, any k − 1 neighbours would be an arbitrary choice.
    k = len(similarity) if (similarity == 1).all() else settings.k
    return topk_prior(similarity.to(name_features.device), k, s=settings.s, metric="precomputed")
