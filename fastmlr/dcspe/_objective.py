"""What a training step minimises. None of it waits for the device, so a CUDA graph can hold it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastmlr.dcspe._batches import LabelBatch
from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._loss import DCSPELoss
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse import Rows, SomeRows, SparseRows
from fastmlr.ops.linear_loss import linear_loss


@dataclass(frozen=True)
class Objective:
    """The DCSPE loss alone."""

    geometry: LabelGeometry
    loss: DCSPELoss

    def losses(self, network: DCSPENetwork, x: Rows, y: LabelBatch, rows: Tensor) -> list[Tensor]:
        """The terms of the objective, of which the first is the DCSPE loss.

        `rows` are the places of `x` and `y` in the training set.
        """
        return [self._embedding_loss(network, network.embed_features(x), y.positives, rows)]

    def _embedding_loss(self, network: DCSPENetwork, p: Tensor, y: Rows, rows: Tensor) -> Tensor:
        return self.loss(p, network.embed_labels(y), *self.geometry(y, rows))


class LabelSampler:
    """Picks a step's labels: all that the batch has, and about `count` others at random.

    One of those others weighs 1 / its chance, so the loss is that of all labels on average.
    """

    def __init__(self, shares: np.ndarray, count: int, seed: int) -> None:
        roots = np.sqrt(shares)  # a frequent label has more to unlearn from its negatives
        self._chances = np.minimum(count * roots / roots.sum(), 1).astype(np.float32)
        self._random = np.random.default_rng([seed, 3])

    def __call__(self, positives: SparseRows) -> tuple[np.ndarray, Tensor]:
        """The labels, rising, and their weights."""
        chances = self._chances.copy()
        chances[positives.columns.numpy()] = 1
        chosen = np.flatnonzero(self._random.random(len(chances), np.float32) < chances)
        return chosen, torch.from_numpy(1 / chances[chosen])


@dataclass(frozen=True)
class ObjectiveWithHead(Objective):
    """Adds the head's BCE: summed over a row's known labels, and averaged over the rows."""

    sampler: LabelSampler | None  # None for all labels at every step

    def losses(self, network: DCSPENetwork, x: Rows, y: LabelBatch, rows: Tensor) -> list[Tensor]:
        hidden = network._hidden(x)
        weight, bias, chosen, class_weight = network.head.weight, network.head.bias, None, None
        if self.sampler is not None:
            assert isinstance(y.positives, SparseRows)
            chosen, class_weight = self.sampler(y.positives)
            places = torch.from_numpy(chosen)
            weight, bias = SomeRows.apply(weight, places), bias.index_select(0, places)
        targets, known = y.masks(chosen)
        # The mean is taken by `row_weight`, which spares a pass over the weight's gradient.
        cross_entropy = linear_loss(
            hidden, weight, targets, bias=bias, known=known, reduction="sum",
            class_weight=class_weight, row_weight=hidden.new_full(rows.shape, 1 / len(rows)),
            backend=self.loss.backend,
        )  # fmt: skip
        p = network._project(hidden)
        return [self._embedding_loss(network, p, y.positives, rows), cross_entropy]
