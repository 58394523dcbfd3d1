"""Top-k metrics in which a rare label counts for more (Jain, Prabhu and Varma, 2016)."""

from typing import Any

import numpy as np

from fastmlr._core import checks
from fastmlr.metrics._arrays import as_vector, ratio
from fastmlr.metrics._top_k import rank_discounts, top_hits
from fastmlr.metrics._truth import Truth, read_truth


def propensity_weights(
    training_truth: Any, *, a: float = 0.55, b: float = 1.5, known: Any = None
) -> np.ndarray:
    """Each label's inverse propensity: the weights that `psp_at_k` and `psndcg_at_k` take.

    A label on n of the N training rows weighs 1 + (ln N − 1) · ((b + 1) / (n + b))ᵃ.

    Args:
        training_truth: 0/1 [rows, labels] of the training set, with at least 3 rows.
        a, b: the model's constants. Published figures use the defaults, but 0.5 and 0.4 on
            Wikipedia's sets, and 0.6 and 2.6 on Amazon's.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        float64 [labels], each above 1.

    Example:
        >>> import numpy as np
        >>> from fastmlr import metrics
        >>> training = np.arange(100)[:, None] < [50, 10, 2, 0]  # labels on that many rows
        >>> metrics.propensity_weights(training).round(2).tolist()
        [1.68, 2.56, 4.0, 5.77]
    """
    a, b = checks.number("a", a, low=0), checks.positive("b", b)
    labels = read_truth(training_truth, known)
    if (rows := labels.judged_rows) < 3:  # ln N − 1 would be negative
        raise ValueError(f"training_truth must have at least 3 rows, got {rows}")
    counts = np.bincount(labels.positives.indices, minlength=labels.shape[1])
    return np.asarray(1 + (np.log(rows) - 1) * ((b + 1) / (counts + b)) ** a)


def psp_at_k(truth: Any, scores: Any, k: int, weights: Any, *, known: Any = None) -> float:
    """PSP@k: the weight of the true labels among each row's k best, over the most it could be.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        k: how many of each row's best labels count, at least 1. Ties go to the lower index.
        weights: [labels], as `propensity_weights` gives for the training set.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A ratio of totals over all rows, in [0, 1]. A row with no true label adds to neither.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 1], [0, 1, 0]]
        >>> scores = [[0.9, 0.2, 0.1], [0.3, 0.6, 0.1]]
        >>> metrics.psp_at_k(truth, scores, 1, [1, 2, 4])  # (1 + 2) / (4 + 2)
        0.5
    """
    k, labels = checks.integer("k", k, 1), read_truth(truth, known, scores)
    return _share_of_best(labels, scores, weights, np.ones(min(k, labels.shape[1])), False)


def psndcg_at_k(truth: Any, scores: Any, k: int, weights: Any, *, known: Any = None) -> float:
    """PSnDCG@k: nDCG@k in which a true label gains its weight, over the most it could be.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        k: how many of each row's best labels count, at least 1. Ties go to the lower index.
        weights: [labels], as `propensity_weights` gives for the training set.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A ratio of totals over all rows, in [0, 1]. A row with no true label adds to neither.

    Example:
        >>> from fastmlr import metrics
        >>> round(metrics.psndcg_at_k([[1, 1]], [[0.9, 0.2]], 2, [1, 4]), 3)  # the rare one is late
        0.761
    """
    k, labels = checks.integer("k", k, 1), read_truth(truth, known, scores)
    return _share_of_best(labels, scores, weights, rank_discounts(min(k, labels.shape[1])), True)


def _share_of_best(
    truth: Truth, scores: Any, weights: Any, discounts: np.ndarray, normalise_rows: bool
) -> float:
    """The gain of the ranking, over that of true labels ranked by their weights."""
    weights, k = as_vector("weights", weights, truth.shape[1]), len(discounts)
    ideal = discounts.cumsum()[truth.positives_by_row.clip(1, k) - 1]
    divisors = ideal if normalise_rows else np.ones_like(ideal)

    def gain(rows: np.ndarray, ranks: np.ndarray, labels: np.ndarray) -> float:
        return float((weights[labels] * discounts[ranks] / divisors[rows]).sum())

    rows, labels = truth.positives.tocoo().coords
    labels = labels[np.lexsort((-weights[labels], rows))]
    ranks = np.arange(len(rows)) - truth.positives.indptr[rows]
    best = gain(rows[ranks < k], ranks[ranks < k], labels[ranks < k])
    return min(float(ratio(gain(*top_hits(truth, scores, k)), best)), 1.0)
