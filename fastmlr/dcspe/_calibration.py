"""What held-out training rows decide: when to stop, how to mix the scores, and the threshold.

Only each row's likeliest labels take part, so the cost does not grow with the others.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit
from torch import Tensor

from fastmlr.dcspe._batches import chunks
from fastmlr.dcspe._decoding import VoteDecoder, sigmoid_, stretches
from fastmlr.dcspe._linear_model import fit_linear
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._training import Task
from fastmlr.labels import LabelMatrix
from fastmlr.models.operating_point import logistic
from fastmlr.ops.linear_topk import linear_topk

_BINS = 1000  # of √score, which is fine enough near 0 for very rare labels
_NAMES, _SHARES = ("linear_share", "vote_share"), np.linspace(0, 1, 11)
_INERTIA = 30.0  # in positives: about how many it takes to move a share far from where it starts
_MOST_FOR_FOLDS, _FOLDS = 2000, 5  # with up to so many rows, the linear model is cross-validated
_CALIBRATION_STIFFNESS = 10.0


@dataclass(frozen=True)
class Shortlist:
    """Known entries of held-out rows, among which are all that would be predicted."""

    true: np.ndarray  # bool [entries]
    weights: np.ndarray  # [entries], those of their rows
    positives: float  # the weight of all the rows' positives, on the list or not
    rows: np.ndarray  # [entries], rising

    @staticmethod
    def of(
        labels: LabelMatrix, weights: np.ndarray | None, columns: np.ndarray
    ) -> tuple["Shortlist", np.ndarray]:
        """From each row's candidates, [rows, k]. With a mask like that of the ones it keeps."""
        weights = np.ones(len(columns)) if weights is None else weights
        rows, flat = np.arange(len(columns)).repeat(columns.shape[1]), columns.ravel()
        kept = labels.known.at(rows, flat)
        true, total = labels.at(rows[kept], flat[kept]), weights @ np.diff(labels.positives.indptr)
        entries = Shortlist(true, weights[rows[kept]], float(total), rows[kept])
        return entries, kept.reshape(columns.shape)

    def best_threshold(self, scores: np.ndarray) -> tuple[float, float]:
        """The threshold of highest Micro-F1, and that F1.

        The scores are blurred first, the more the fewer the positives, so that chance gaps between
        a few rows do not decide.
        """
        if not self.true.any():
            return 0.5, 0.0
        blur = 0.2 * _BINS * self.positives ** (-1 / 4)
        blurred = (gaussian_filter1d(counts, blur) for counts in self._bins(scores))
        guesses, hits = (counts[::-1].cumsum()[::-1] for counts in blurred)
        f1 = 2 * hits / (guesses + self.positives)
        best = np.flatnonzero(f1 >= f1.max() - 1e-4)  # the middle of a flat top
        return float((best[len(best) // 2] / _BINS) ** 2), float(f1.max())

    def average_precision(self, scores: np.ndarray) -> float:
        """Of all entries together."""
        seen, true = (counts[::-1] for counts in self._bins(scores))
        return float(true @ (true.cumsum() / np.maximum(seen.cumsum(), 1e-12)) / self.positives)

    def link(self, margins: np.ndarray, usual: tuple[float, float]) -> tuple[float, float]:
        """The slope and the offset that make logits of margins, drawn a little to `usual`."""
        design = np.column_stack([margins, np.ones(len(margins))])
        slope, offset = logistic(design, self.true, self.weights, np.array(usual), 0.25).tolist()
        return slope, offset

    def calibration(self, scores: np.ndarray) -> list[float]:
        """For `VoteDecoder.calibrated`. Few rows leave the scores much as they are."""
        parts = [
            part.numpy().copy() for part in stretches(torch.tensor(scores, dtype=torch.float64))
        ]
        ends = np.array([-4, -2, 0, 0])  # where each stretch starts to count
        design = np.column_stack([np.column_stack(parts) - ends, np.ones(len(scores))])
        usual = np.array([1, 1, 1, 1, 0.0])
        *slopes, shift = logistic(design, self.true, self.weights, usual, _CALIBRATION_STIFFNESS, 4)
        return [*map(float, slopes), float(shift - ends @ slopes)]

    def with_each_rows_best(self, scores: np.ndarray) -> np.ndarray:
        """As a threshold sees the scores of a model that tags every row."""
        starts = np.flatnonzero(np.diff(self.rows, prepend=-1))
        best = np.maximum.reduceat(scores, starts).repeat(np.diff(starts, append=len(scores)))
        return np.where(scores == best, 1, scores)

    def _bins(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the entries in each, and of the true ones."""
        bins = np.minimum(np.sqrt(scores) * _BINS, _BINS - 1).astype(np.int64)
        true = np.bincount(bins[self.true], self.weights[self.true], _BINS)
        return np.bincount(bins, self.weights, _BINS), true.astype(np.float64)


def _length(labels: LabelMatrix) -> int:
    """How many of a row's labels go on the shortlist: several times what it is likely to have."""
    usual = labels.shape[1] * labels.positives.nnz / max(labels.known.count(), 1)
    return min(labels.shape[1], 20 + int(4 * usual))


def micro_f1_of_head(network: DCSPENetwork, judging: Task) -> float:
    """At its best threshold."""
    head, k = network.head, _length(judging.labels)
    with torch.no_grad():
        parts = chunks(judging.x, judging.device, head.weight.shape[1])
        hidden = torch.cat([network._hidden(x) for _, x in parts])
        backend = judging.settings.backend
        logits, columns = linear_topk(hidden, head.weight, k, bias=head.bias, backend=backend)
    entries, kept = Shortlist.of(judging.labels, judging.weights, columns.cpu().numpy())
    return entries.best_threshold(logits.sigmoid().cpu().numpy()[kept])[1]


def calibrate(decoder: VoteDecoder, task: Task, judging: Task) -> VoteDecoder:
    """Chooses what the settings leave open. The decoder has not seen `judging`, a part of `task`.

    Its shares are where the choice starts, and only as many rows as show a gain move them.
    """
    settings, folded = task.settings, None
    usual_link = decoder.margin_slope, decoder.margin_offset
    decoder = replace(decoder, tags_every_row=task.tags_every_row)
    if not judging.labels.positives.nnz:
        return decoder
    entries, (logits, margins, votes, abstentions) = _shortlist(decoder, judging)
    if decoder.linear is not None:
        folded = _cross_validated(task) if len(task.rows) <= _MOST_FOR_FOLDS else None
        listed, their_margins = folded or (entries, margins)
        slope, offset = listed.link(their_margins.astype(np.float64), usual_link)
        decoder = replace(decoder, margin_slope=slope, margin_offset=offset)

    def scores(mix: VoteDecoder) -> np.ndarray:
        own = sigmoid_(mix.mixed(torch.tensor(logits), torch.tensor(margins))).numpy()
        return own + mix.vote_share * (votes + (abstentions - 1) * own)

    def merit(mix: VoteDecoder, start: VoteDecoder = decoder) -> float:
        moved = sum((getattr(mix, x) - getattr(start, x)) ** 2 for x in _NAMES)
        return entries.average_precision(scores(mix)) - _INERTIA * moved / entries.positives

    for name in (*_NAMES, _NAMES[0]):
        if getattr(settings, name) is None:
            trials: list[Any] = [{name: round(float(share), 2)} for share in _SHARES]
            decoder = max([decoder, *(replace(decoder, **trial) for trial in trials)], key=merit)
    mixed = scores(decoder)
    decoder = replace(decoder, calibration=entries.calibration(mixed))
    if settings.threshold is not None:
        return decoder

    def best_threshold(entries: Shortlist, scores: np.ndarray) -> float:
        seen = entries.with_each_rows_best(scores) if decoder.tags_every_row else scores
        return min(entries.best_threshold(seen)[0], 0.5 if decoder.tags_every_row else 1)

    threshold = best_threshold(entries, mixed)
    if folded:  # many more rows, which speak for as much of a score as is the linear model's
        its_own = best_threshold(listed, expit(slope * their_margins + offset))
        say = listed.positives * (decoder.linear_share * (1 - decoder.vote_share)) ** 2
        threshold += (its_own - threshold) * say / (say + entries.positives)
    return replace(decoder, threshold=float(decoder.calibrated(torch.tensor([threshold]))))


def _shortlist(decoder: VoteDecoder, judging: Task) -> tuple[Shortlist, list[np.ndarray]]:
    """With its entries' logits, margins, votes and abstentions."""
    found, k = [], _length(judging.labels)
    for _, (logits, margins, vote, abstentions) in decoder.opinions(judging.x):
        rough = logits.sigmoid()
        if margins is not None:
            rough += margins.mul(decoder.margin_slope).sigmoid_()
        columns = rough.add_(vote).topk(k, sorted=False).indices
        theirs = [_gather(x, columns) for x in (logits, margins, vote, abstentions)]
        found.append([columns, *theirs])
    listed, *opinions = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
    entries, kept = Shortlist.of(judging.labels, judging.weights, listed)
    return entries, [x[kept] for x in opinions]


def _gather(opinion: Tensor | None, columns: Tensor) -> Tensor:
    return torch.zeros(columns.shape) if opinion is None else opinion.gather(1, columns)


def _cross_validated(task: Task) -> tuple[Shortlist, np.ndarray]:
    """Every row's likeliest labels, with their margins from a linear model of other rows."""
    folds = np.random.default_rng(task.seed).permutation(len(task.rows)) % _FOLDS
    margins = np.empty((len(folds), k := _length(task.labels)), np.float32)
    columns = np.empty(margins.shape, np.int64)
    for fold in range(_FOLDS):
        own, others = task.rows[folds == fold], task.rows[folds != fold]
        [model] = fit_linear(task, [others])
        best = model.suited_to(task.x).margins(task.x[own]).topk(k)
        margins[own], columns[own] = best.values.numpy(), best.indices.numpy()
    entries, kept = Shortlist.of(task.labels, task.weights, columns)
    return entries, margins[kept]
