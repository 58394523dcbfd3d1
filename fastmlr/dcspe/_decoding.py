"""From latent points back to label scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fastmlr.dcspe._arrays import Matrix, split_known
from fastmlr.dcspe._batches import chunks, in_whole_tiles
from fastmlr.dcspe._geometry import distinct_sets
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse import Rows
from fastmlr.ops.nearest import nearest

_SHARPNESS = 20.0  # a voter's weight is softmax(sharpness · cosine + ln sample_weight)


@dataclass(frozen=True)
class Decoder:
    """A trained network with its codebook: latent points, and the labels of each.

    A method's decoder is a subclass, whose further fields are the choices that it saves.
    """

    network: DCSPENetwork
    points: Tensor  # [codes, M]
    labels: sparse.csr_array  # [codes, labels], as in Targets
    weights: np.ndarray | None = field(default=None, kw_only=True)  # [codes], unless all are equal

    @classmethod
    def choice_names(cls) -> list[str]:
        return [choice.name for choice in fields(cls)[len(fields(Decoder)) :]]

    @property
    def choices(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.choice_names()}

    def to(self, device: torch.device) -> Self:
        return replace(self, network=self.network.to(device), points=self.points.to(device))

    def scores(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Chunks of rows, with their float32 scores in (0, 1)."""
        for rows, scores in self._scores(x):
            yield rows, scores.clamp_(1e-30, 1 - 2**-24).numpy()

    def decisions(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Chunks of rows, with their predicted labels."""
        raise NotImplementedError

    def label_points(self) -> tuple[list[int], Tensor]:
        """The labels that training has seen, and a latent point for each."""
        holders = split_known(self.labels)[0].T.tocsr()  # [labels, codes]
        seen = np.flatnonzero(np.diff(holders.indptr))
        return seen.tolist(), self._place(seen, holders)

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, Tensor]]:
        raise NotImplementedError

    def _place(self, labels: np.ndarray, holders: sparse.csr_array) -> Tensor:
        raise NotImplementedError

    def _chunks(self, x: Matrix, width: int = 0) -> Iterator[tuple[slice, Rows]]:
        """`width` is that of the widest array which the caller makes for a chunk."""
        widths = width, self.labels.shape[1], *self.network.latent.weight.shape
        return chunks(x, self.points.device, max(widths))

    def _forward(self, x: Rows) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad(), full_precision(self.points.device):
            p, logits = self.network(in_whole_tiles(x))
        return p[: len(x)], None if logits is None else logits[: len(x)]


@dataclass(frozen=True)
class VoteDecoder(Decoder):
    """Mixes the head's probabilities with a vote. The codes are Fp of the training rows."""

    n_voters: int
    vote_share: float = 0.5
    threshold: float = 0.5

    @classmethod
    def build(
        cls,
        network: DCSPENetwork,
        x: Matrix,
        labels: sparse.csr_array,
        n_voters: int,
        weights: np.ndarray | None,
    ) -> Self:
        return cls(network, embed(network, x), labels, min(n_voters, x.shape[0]), weights=weights)

    def decisions(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        return ((rows, scores >= self.threshold) for rows, scores in self.scores(x))

    def opinions(self, x: Matrix) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The head's probabilities, and the vote of the nearest training rows."""
        positive, unknown = split_known(self.labels)
        for rows, part in self._chunks(x, self.n_voters):
            p, logits = self._forward(part)
            assert logits is not None
            # In float32, torch's vector and scalar loops round differently, so a row's place shows.
            head = logits.double().sigmoid_().float().cpu()
            distances, voters = nearest(p, self.points, self.n_voters, metric="cosine")
            closeness = -_SHARPNESS * distances
            if self.weights is not None:
                closeness += torch.from_numpy(np.log(self.weights[voters.cpu().numpy()])).to(p)
            weights = closeness.softmax(dim=1).flatten().cpu().numpy()
            offsets = np.arange(0, len(weights) + 1, self.n_voters)
            entries = weights, voters.flatten().cpu().numpy(), offsets
            ballots = sparse.csr_array(entries, (len(p), len(self.points)))
            vote = torch.from_numpy((ballots @ positive).toarray())
            if unknown.nnz:  # a voter who does not know a label leaves its weight to the head
                vote.addcmul_(torch.from_numpy((ballots @ unknown).toarray()), head)
            yield rows, head, vote

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, head.lerp_(vote, self.vote_share)) for rows, head, vote in self.opinions(x))

    def _place(self, labels: np.ndarray, holders: sparse.csr_array) -> Tensor:
        """At the centre of the rows that have the label."""
        sums = torch.from_numpy(holders[labels] @ self.points.cpu().numpy())
        return functional.normalize(sums.float())


@dataclass(frozen=True)
class NearestSetDecoder(Decoder):
    """Predicts a whole label set. The codes are Fe of the distinct sets seen in training."""

    @classmethod
    def build(cls, network: DCSPENetwork, labels: sparse.csr_array) -> Self:
        sets = distinct_sets(labels)[0]
        return cls(network, embed(network, sets, labels=True), sets)

    def decisions(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        for rows, part in self._chunks(x):
            sets = nearest(self._forward(part)[0], self.points, 1)[1][:, 0]
            yield rows, self.labels[sets.cpu().numpy()].toarray() > 0

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """1 / (1 + the distance to the nearest set that has the label)."""
        holders = self.labels.T.tocsr()
        sets, offsets = (torch.tensor(part) for part in (holders.indices, holders.indptr[:-1]))
        points = self.points.double()  # cdist's product would lose the near pairs in float32
        for rows, part in self._chunks(x, len(points)):
            distances = torch.cdist(points, self._forward(part)[0].double()).float().cpu()
            closeness = distances.add_(1).reciprocal_()
            yield rows, functional.embedding_bag(sets, closeness, offsets, mode="max").T

    def _place(self, labels: np.ndarray, holders: sparse.csr_array) -> Tensor:
        """At Fe of the set that holds the label alone."""
        alone = sparse.eye_array(holders.shape[0], dtype=np.float32, format="csr")[labels]
        return embed(self.network, alone, labels=True)


def full_precision(device: torch.device) -> torch.autocast:
    """Switches off a caller's autocast."""
    return torch.autocast(device.type, enabled=False)


def embed(network: DCSPENetwork, matrix: Matrix, labels: bool = False) -> Tensor:
    """Fp, or with `labels` Fe, of every row."""
    weight = network.latent.weight
    points = weight.new_empty(matrix.shape[0], weight.shape[1])
    function = network.embed_labels if labels else network.embed_features
    with torch.no_grad(), full_precision(weight.device):
        for rows, part in chunks(matrix, weight.device, max(weight.shape)):
            points[rows] = function(in_whole_tiles(part))[: len(part)]
    return points
