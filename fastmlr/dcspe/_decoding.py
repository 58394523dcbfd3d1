"""From latent points back to label scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fastmlr.dcspe._batches import chunks, in_whole_tiles
from fastmlr.dcspe._geometry import distinct_sets
from fastmlr.dcspe._linear_model import LinearModel, product
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse_rows import Rows
from fastmlr.encoders.base import Matrix
from fastmlr.labels import LabelMatrix
from fastmlr.models.features import decided
from fastmlr.ops.nearest import nearest
from fastmlr.ops.nearest.codebook import Codebook

_SHARPNESS = 20.0  # a voter's weight is softmax(sharpness · cosine + ln sample_weight)
_WORTH_PACKING = 100  # queries, from which a `Codebook` repays its making
_STRETCHES = (-np.inf, -4), (-4, -2), (-2, 0), (0, np.inf)  # of logits, each calibrated apart


@dataclass(frozen=True)
class Decoder:
    """A trained network with its codebook: latent points, and the labels of each.

    A method's decoder is a subclass, whose further fields are the choices that it saves.
    """

    network: DCSPENetwork
    points: Tensor  # [codes, M]
    labels: LabelMatrix  # [codes, labels]
    weights: np.ndarray | None = field(default=None, kw_only=True)  # [codes], unless all are equal
    linear: LinearModel | None = field(default=None, kw_only=True)
    # Weights [features, labels] that `partial_fit` adds to the classifiers' logits.
    corrections: sparse.csr_array | None = field(default=None, kw_only=True)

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
        holders = self.labels.positives.T.tocsr()  # [labels, codes]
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


class Opinions(NamedTuple):
    """On a chunk of rows. Each is [rows, labels], on the CPU."""

    logits: Tensor  # the head's
    margins: Tensor | None  # the linear model's
    votes: Tensor  # the weight of the voters who have the label
    abstentions: Tensor | None  # and of those who do not know it


@dataclass(frozen=True)
class VoteDecoder(Decoder):
    """Mixes the head, the linear model and a vote. The codes are Fp of the training rows."""

    n_voters: int
    vote_share: float = 0.5
    threshold: float = 0.5
    linear_share: float = 0.0
    margin_slope: float = 5.0  # these two turn the linear model's margin into a logit
    margin_offset: float = 0.5
    calibration: Sequence[float] = ()  # of the mixed score's logit: a slope a stretch, and a shift
    tags_every_row: bool = False  # a row's best label needs no threshold

    @classmethod
    def build(
        cls,
        network: DCSPENetwork,
        x: Matrix,
        labels: LabelMatrix,
        n_voters: int,
        weights: np.ndarray | None,
        linear: LinearModel | None,
    ) -> Self:
        n_voters = min(n_voters, x.shape[0])
        return cls(network, embed(network, x), labels, n_voters, weights=weights, linear=linear)

    def decisions(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        return (
            (at, decided(part, self.threshold, self.tags_every_row)) for at, part in self.scores(x)
        )

    def logits(self, x: Matrix) -> np.ndarray:
        """Of the classifiers together, [rows, labels]."""
        head = torch.cat([self._forward(part)[1] for _, part in self._chunks(x)]).cpu()  # type: ignore[misc]
        margins = None if self.linear is None else self.linear.suited_to(x).margins(x)
        return self.mixed(head, margins, x).numpy()

    def opinions(self, x: Matrix) -> Iterator[tuple[slice, Opinions]]:
        known, linear = self.labels.known, self.linear and self.linear.suited_to(x)
        voters = (
            self.points if x.shape[0] < _WORTH_PACKING else Codebook(self.points, metric="cosine")
        )
        for rows, part in self._chunks(x, self.n_voters):
            p, logits = self._forward(part)
            assert logits is not None
            margins = None if linear is None else linear.margins(_part(x, rows))
            ballots, abstentions = self._ballots(p, voters), None
            if not known.all():
                listed = torch.from_numpy(product(ballots, known.listed))
                abstentions = listed if known.lists_unknown else (1 - listed).clamp_(min=0)
            votes = torch.from_numpy(product(ballots, self.labels.positives))
            yield rows, Opinions(logits.cpu(), margins, votes, abstentions)

    def mixed(self, logits: Tensor, margins: Tensor | None, x: Matrix = None) -> Tensor:
        """The logits of the two classifiers together. Overwrites both of theirs."""
        if margins is not None:
            share = self.linear_share
            margins.mul_(share * self.margin_slope).add_(share * self.margin_offset)
            logits.mul_(1 - share).add_(margins)
        if self.corrections is not None:
            logits += torch.from_numpy(product(x, self.corrections))
        return logits

    def calibrated(self, scores: Tensor) -> Tensor:
        """Keeps their order. Overwrites the argument."""
        if not self.calibration:
            return scores
        *slopes, shift = self.calibration
        logits = torch.full_like(scores, shift)
        for slope, part in zip(slopes, stretches(scores), strict=True):
            logits += part.mul_(slope)
        return sigmoid_(logits)

    def _ballots(self, p: Tensor, voters: Tensor | Codebook) -> sparse.csr_array:
        """[rows, codes]: the weight of each row's nearest training rows, which add up to 1."""
        distances, nearby = nearest(p, voters, self.n_voters, metric="cosine")
        closeness = -_SHARPNESS * distances
        if self.weights is not None:
            closeness += torch.from_numpy(np.log(self.weights[nearby.cpu().numpy()])).to(p)
        weights = closeness.softmax(dim=1).flatten().cpu().numpy()
        # With the labels' type of index, or SciPy would convert all of theirs for each chunk.
        index = self.labels.positives.indices.dtype
        offsets = np.arange(0, len(weights) + 1, self.n_voters, dtype=index)
        entries = weights, nearby.flatten().cpu().numpy().astype(index), offsets
        return sparse.csr_array(entries, (len(p), len(self.points)))

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, Tensor]]:
        share = self.vote_share
        for rows, (head, margins, votes, abstentions) in self.opinions(x):
            scores = sigmoid_(self.mixed(head, margins, _part(x, rows)))
            # A voter who does not know a label leaves its weight to the classifiers.
            scores *= 1 - share if abstentions is None else abstentions.mul_(share).add_(1 - share)
            scores += votes.mul_(share)
            yield rows, self.calibrated(scores)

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
        return cls(network, embed(network, sets, labels=True), LabelMatrix.complete(sets))

    def decisions(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        for rows, part in self._chunks(x):
            sets = nearest(self._forward(part)[0], self.points, 1)[1][:, 0]
            yield rows, self.labels.positives[sets.cpu().numpy()].toarray() > 0

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """1 / (1 + the distance to the nearest set that has the label)."""
        holders = self.labels.positives.T.tocsr()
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


def _part(x: Matrix, rows: slice) -> Matrix:
    return x if rows.stop - rows.start == x.shape[0] else x[rows]


def sigmoid_(logits: Tensor) -> Tensor:
    """Torch's own rounds a tensor's last few entries differently, so a row's place would show."""
    return logits.clamp_(min=-80).neg_().exp_().add_(1).reciprocal_()


def stretches(scores: Tensor) -> Iterator[Tensor]:
    """Their logits within each of `_STRETCHES` in turn, in one buffer. Overwrites `scores`."""
    buffer = 1 - scores.clamp_(1e-30, 1 - 2**-24)
    logits = scores.div_(buffer).log_()
    return (torch.clamp(logits, low, high, out=buffer) for low, high in _STRETCHES)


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
