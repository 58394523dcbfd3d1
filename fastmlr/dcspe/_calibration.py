"""What held-out training rows decide: when to stop, how to mix the scores, and the threshold.

Only each row's likeliest labels take part, so the cost does not grow with the others.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from fastmlr.dcspe._batches import as_rows, chunks
from fastmlr.dcspe._decoding import KNOTS, Opinions, VoteDecoder
from fastmlr.dcspe._linear_model import fit_linear, name_weights
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse_weights import SparseWeights
from fastmlr.dcspe._training import Task
from fastmlr.encoders.table import looks_like_text
from fastmlr.labels import LabelMatrix
from fastmlr.models.operating_point import logistic
from fastmlr.models.recording import favour
from fastmlr.ops.linear_topk import linear_topk

_BINS = 1000  # of √score, which is fine enough near 0 for very rare labels
_SHARES = [0.05, *(tenths / 10 for tenths in range(11))]
_TRIALS = {"linear_share": _SHARES, "vote_share": _SHARES, "names": [0.5, 0.75, 1.25, 1.5, 2, 3]}
_INERTIA = 30.0  # in positives: about how many it takes to move a share far from where it starts
# Of the best threshold, where many rows chose it. Micro-F1 is flat about its peak, while rare
# labels gain from a lower one.
_LOWERED = 0.92
_MOST_FOR_FOLDS, _FOLDS = 2000, 5  # with up to so many rows, the linear model is cross-validated
# A calibration is drawn to these four slopes, rarity's slope and shift, with these stiffnesses.
_USUAL_CALIBRATION, _STIFFNESS = np.array([[1, 1, 1, 1, 0.15, 0], [10, 10, 10, 10, 100, 10]])
# Rarity's least slope is otherwise 0, as to hold rare labels back costs them far more than it gains
# in all. On text this much raises Macro-F1 and PSP@5 and leaves Micro-F1; on tables it lowers P@1.
_LEAST_LIFT_ON_TEXT = 0.2


@dataclass(frozen=True)
class Shortlist:
    """Known entries of held-out rows, among which are all that would be predicted."""

    true: np.ndarray  # bool [entries]
    weights: np.ndarray  # [entries], those of their rows
    positives: float  # the weight of all the rows' positives, on the list or not
    rows: np.ndarray  # [entries], rising
    favour: float = 1  # how many times as likely a positive was to be recorded as a negative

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

    def fair(self, favour: float) -> "Shortlist":
        """With the negatives weighted as if they had been recorded as often as the positives."""
        return replace(self, weights=self.weights * np.where(self.true, 1, favour), favour=favour)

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

    def calibration(self, logits: np.ndarray, rarity: np.ndarray, lift: float) -> dict[str, Any]:
        """For `VoteDecoder.calibrated`. Few rows leave the scores much as they are.

        `lift` is the least slope of rarity.
        """

        def stretches(x: np.ndarray) -> np.ndarray:
            """How much of the way from 0 to each lies between each two knots."""
            return x[:, None].clip(KNOTS[:-1], KNOTS[1:]) - np.clip(0, KNOTS[:-1], KNOTS[1:])

        design = np.column_stack([stretches(logits), rarity, np.ones(len(logits))])
        least = [0.1] * 4 + [lift]
        usual = _USUAL_CALIBRATION - [0, 0, 0, 0, 0, np.log(self.favour)]
        found = logistic(design, self.true, self.weights, usual, _STIFFNESS, least)
        *slopes, of_rarity, shift = found.tolist()
        values = stretches(KNOTS) @ slopes + shift
        return {"calibration": values.tolist(), "rarity_slope": of_rarity}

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


def calibrate(
    decoder: VoteDecoder, task: Task, training: Task, judging: Task
) -> tuple[VoteDecoder, float]:
    """Chooses what the settings leave open, and the strength for the linear model's `with_names`.

    The decoder has seen `training` and not `judging`, the two parts of `task`. Its shares are where
    the choice starts, and only as many rows as show a gain move them.
    """
    settings, folded = task.settings, False
    usual_link = decoder.margin_slope, decoder.margin_offset
    decoder = replace(decoder, tags_every_row=task.tags_every_row)
    if not judging.labels.positives.nnz:
        return decoder, 1
    columns, opinions = _shortlist(decoder, training, judging)
    entries, kept = Shortlist.of(judging.labels, judging.weights, columns)
    rarity, logits, margins, names, votes, abstentions = (x[kept] for x in opinions)
    evidence = judging.labels, columns, opinions[1]
    if decoder.linear is not None:
        listed, their_margins = entries, margins + names
        if folded := len(task.rows) <= _MOST_FOR_FOLDS:
            columns, all_margins = _cross_validated(task)
            listed, kept = Shortlist.of(task.labels, task.weights, columns)
            their_margins = all_margins[kept]
        slope, offset = listed.link(their_margins.astype(np.float64), usual_link)
        decoder = replace(decoder, margin_slope=slope, margin_offset=offset)
        if folded:
            evidence = task.labels, columns, slope * all_margins + offset
    entries = entries.fair(favour(task.labels, *evidence))

    def joint_logits(trial: dict[str, Any]) -> np.ndarray:
        named = None if decoder.linear is None else margins + trial["names"] * names
        unknown = None if task.labels.known.all() else abstentions.copy()
        mix = replace(decoder, linear_share=trial["linear_share"], vote_share=trial["vote_share"])
        return mix.joint_logits(Opinions(logits.copy(), None, named, votes.copy(), unknown))

    def merit(trial: dict[str, Any]) -> float:
        moved = sum(((trial[x] - start[x]) / max(values)) ** 2 for x, values in _TRIALS.items())
        precision = entries.average_precision(expit(joint_logits(trial)))
        return precision - _INERTIA * moved / entries.positives

    start: dict[str, Any] = {x: getattr(decoder, x, 1) for x in _TRIALS}
    best = start
    for name in (*_TRIALS, "linear_share"):
        if names.any() if name == "names" else getattr(settings, name) is None:
            best = max([best, *(best | {name: value} for value in _TRIALS[name])], key=merit)
    joint, strength = joint_logits(best), best.pop("names")
    lift = _LEAST_LIFT_ON_TEXT if looks_like_text(task.x) else 0
    decoder = replace(decoder, **best, **entries.calibration(joint, rarity, lift))
    if settings.threshold is not None:
        return decoder, strength

    def best_threshold(entries: Shortlist, scores: np.ndarray) -> float:
        seen = entries.with_each_rows_best(scores) if decoder.tags_every_row else scores
        return min(entries.best_threshold(seen)[0], 0.5 if decoder.tags_every_row else 1)

    threshold = best_threshold(entries, decoder.calibrated(joint, rarity))
    if folded:  # many more rows, which speak for as much of a score as is the linear model's
        its_scores = expit(slope * their_margins + offset - np.log(entries.favour))
        its_own = best_threshold(listed.fair(entries.favour), its_scores)
        say = listed.positives * (decoder.linear_share * (1 - decoder.vote_share)) ** 2
        threshold += (its_own - threshold) * say / (say + entries.positives)
    return replace(decoder, threshold=threshold if folded else _LOWERED * threshold), strength


def _shortlist(
    decoder: VoteDecoder, training: Task, judging: Task
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each row's likeliest labels, [rows, k], with their rarity, logits, margins, names' margins,
    votes and abstentions.
    """
    found, k, weights = [], _length(judging.labels), None
    if training.named is not None and decoder.linear is not None:
        weights = SparseWeights(name_weights(training.names, training.named, training.labels))
    for rows, (logits, _, margins, vote, abstentions) in decoder.opinions(judging.x):
        names = None if weights is None else weights.product(as_rows(judging.x[rows]))
        rough = expit(logits) + vote
        if margins is not None:
            rough += expit(decoder.margin_slope * (margins if names is None else margins + names))
        columns = _highest(rough, k)
        theirs = [_gather(x, columns) for x in (logits, margins, names, vote, abstentions)]
        found.append([columns, decoder.rarity[columns], *theirs])
    listed, *opinions = map(np.concatenate, zip(*found, strict=True))
    return listed, opinions


def _highest(scores: np.ndarray, k: int) -> np.ndarray:
    return torch.from_numpy(scores).topk(k, sorted=False).indices.numpy()


def _gather(opinion: np.ndarray | None, columns: np.ndarray) -> np.ndarray:
    if opinion is None:
        return np.zeros(columns.shape, np.float32)
    return np.take_along_axis(opinion, columns, 1)


def _cross_validated(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Every row's likeliest labels, with their margins from a linear model of other rows."""
    folds = np.random.default_rng(task.seed).permutation(len(task.rows)) % _FOLDS
    margins = np.empty((len(folds), k := _length(task.labels)), np.float32)
    columns = np.empty(margins.shape, np.int64)
    for fold in range(_FOLDS):
        own, others = task.rows[folds == fold], task.rows[folds != fold]
        [model] = fit_linear(task, [others])
        theirs = model.with_names(task.subset(others), 1).margins(as_rows(task.x[own]))
        columns[own] = _highest(theirs, k)
        margins[own] = _gather(theirs, columns[own])
    return columns, margins
