"""What held-out training rows decide: the vote's share of a score, and the threshold."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

from fastmlr.dcspe._arrays import Matrix
from fastmlr.dcspe._decoding import VoteDecoder

_BINS = 1000  # of √score, which is fine enough near 0 for very rare labels
_LEAST_SHARE, _MOST_SHARE = 0.2, 0.8


def calibrate(
    decoder: VoteDecoder,
    x: Matrix,
    labels: sparse.csr_array,
    vote_share: float | None,
    threshold: float | None,
) -> VoteDecoder:
    """Chooses whichever of the two is None."""
    if vote_share is None:
        vote_share = _least_squares_share(decoder, x, labels)
    decoder = replace(decoder, vote_share=vote_share)
    if threshold is None:
        threshold = best_threshold(decoder.scores(x), labels)[0]
    return replace(decoder, threshold=threshold)


def best_threshold(
    scores: Iterable[tuple[slice, np.ndarray]], labels: sparse.csr_array
) -> tuple[float, float]:
    """The threshold of highest Micro-F1 over the known entries, and that F1.

    The scores are blurred first, the more the fewer the positives, so that chance gaps between a
    few rows do not decide.
    """
    seen, true = np.zeros(_BINS), np.zeros(_BINS)
    for rows, part in scores:
        bins = torch.from_numpy(part).sqrt().mul_(_BINS).clamp_(max=_BINS - 1).short()
        seen += torch.bincount(bins.flatten(), minlength=_BINS).numpy()
        listed = labels[rows].tocoo()
        theirs = bins.numpy()[listed.coords]
        true += np.bincount(theirs[listed.data == 1], minlength=_BINS)
        seen -= np.bincount(theirs[listed.data != 1], minlength=_BINS)
    if not true.any():
        return 0.5, 0.0
    blur = 0.2 * _BINS * true.sum() ** (-1 / 4)
    guesses, hits = (
        gaussian_filter1d(counts, blur)[::-1].cumsum()[::-1] for counts in (seen, true)
    )
    f1 = 2 * hits / (guesses + true.sum())
    best = np.flatnonzero(f1 >= f1.max() - 1e-4)  # the middle of a flat top
    return float((best[len(best) // 2] / _BINS) ** 2), float(f1.max())


def _least_squares_share(decoder: VoteDecoder, x: Matrix, labels: sparse.csr_array) -> float:
    along = length = 0.0
    for rows, head, vote in decoder.opinions(x):
        target = torch.from_numpy(labels[rows].toarray())
        difference = vote.sub_(head).mul_(target == target.floor())
        along += float((difference * (target - head)).sum())
        length += float(difference.square().sum())
    return float(np.clip(along / length, _LEAST_SHARE, _MOST_SHARE)) if length else 0.5
