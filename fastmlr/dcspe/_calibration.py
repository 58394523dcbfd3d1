"""What held-out training rows decide: the vote's share of a score, and the threshold.

`weights` are those of the rows, or None where all are 1.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

from fastmlr.dcspe._arrays import Matrix, split_known
from fastmlr.dcspe._decoding import VoteDecoder

_BINS = 1000  # of √score, which is fine enough near 0 for very rare labels
_LEAST_SHARE, _MOST_SHARE = 0.2, 0.8


def calibrate(
    decoder: VoteDecoder,
    x: Matrix,
    labels: sparse.csr_array,
    vote_share: float | None,
    threshold: float | None,
    weights: np.ndarray | None,
) -> VoteDecoder:
    """Chooses whichever of the two is None."""
    if vote_share is None:
        vote_share = _least_squares_share(decoder, x, labels, weights)
    decoder = replace(decoder, vote_share=vote_share)
    if threshold is None:
        threshold = best_threshold(decoder.scores(x), labels, weights)[0]
    return replace(decoder, threshold=threshold)


def best_threshold(
    scores: Iterable[tuple[slice, np.ndarray]],
    labels: sparse.csr_array,
    weights: np.ndarray | None = None,
) -> tuple[float, float]:
    """The threshold of highest Micro-F1 over the known entries, and that F1.

    The scores are blurred first, the more the fewer the positives, so that chance gaps between a
    few rows do not decide.
    """
    seen, true = np.zeros(_BINS), np.zeros(_BINS)
    for rows, part in scores:
        bins = torch.from_numpy(part).sqrt().mul_(_BINS).clamp_(max=_BINS - 1).short()
        each = None if weights is None else torch.from_numpy(weights[rows].repeat(part.shape[1]))
        seen += torch.bincount(bins.flatten(), each, minlength=_BINS).numpy()
        listed = labels[rows].tocoo()
        theirs = bins.numpy()[listed.coords]
        counts = 1.0 if weights is None else weights[rows][listed.row]
        true += np.bincount(theirs, counts * (listed.data == 1), _BINS)
        seen -= np.bincount(theirs, counts * (listed.data != 1), _BINS)
    if not true.any():
        return 0.5, 0.0
    blur = 0.2 * _BINS * true.sum() ** (-1 / 4)
    guesses, hits = (
        gaussian_filter1d(counts, blur)[::-1].cumsum()[::-1] for counts in (seen, true)
    )
    f1 = 2 * hits / (guesses + true.sum())
    best = np.flatnonzero(f1 >= f1.max() - 1e-4)  # the middle of a flat top
    return float((best[len(best) // 2] / _BINS) ** 2), float(f1.max())


def micro_f1(
    decisions: Iterable[tuple[slice, np.ndarray]],
    labels: sparse.csr_array,
    weights: np.ndarray | None,
) -> float:
    """Over the known entries of `Targets.labels`, a chunk of rows at a time."""
    positive, unknown = split_known(labels)
    hits, guesses = np.zeros((2, labels.shape[0]))
    for rows, predicted in decisions:
        hits[rows] = positive[rows].multiply(predicted).sum(axis=1)
        guesses[rows] = predicted.sum(axis=1) - unknown[rows].multiply(predicted).sum(axis=1)
    weights = np.ones(len(hits)) if weights is None else weights
    return float(2 * (hits @ weights) / ((guesses + np.diff(positive.indptr)) @ weights or 1))


def _least_squares_share(
    decoder: VoteDecoder, x: Matrix, labels: sparse.csr_array, weights: np.ndarray | None
) -> float:
    along = length = 0.0
    for rows, head, vote in decoder.opinions(x):
        target = torch.from_numpy(labels[rows].toarray())
        difference = vote.sub_(head).mul_(target == target.floor())
        weighted = difference
        if weights is not None:
            weighted = difference * torch.from_numpy(weights[rows, None]).float()
        along += float((weighted * (target - head)).sum())
        length += float((weighted * difference).sum())
    return float(np.clip(along / length, _LEAST_SHARE, _MOST_SHARE)) if length else 0.5
