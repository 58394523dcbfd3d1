"""Metrics of a whole ranking, which follow from how many entries outscore each positive."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastmlr.metrics._arrays import ratio, transpose
from fastmlr.metrics._truth import Truth, cost_chunks, read_truth

# What a call into NumPy costs, and sorting for each entry, in units of one vectorised comparison.
_CALL, _SORT = 10_000, 40


def ranking_loss(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The share of a row's (true, false) label pairs that are in the wrong order. Lower is better.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        The mean over rows, in [0, 1]. A tie is wrong, and a row with no such pair counts as 0.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> scores = [[0.9, 0.2, 0.1], [0.7, 0.6, 0.3]]
        >>> metrics.ranking_loss(truth, scores)  # no pair of the first row, and both of the second
        0.5
    """
    return mean_ranking_loss(read_truth(truth, known), scores)


def average_precision(truth: Any, scores: Any, *, known: Any = None) -> np.ndarray:
    """Each label's area under its precision-recall curve, not interpolated.

    For every true row of a label, take the share of true rows among those that score at least as
    high. The label's value is the mean of these shares.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        float64 [labels], with NaN for a label that has no true row.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 0]]
        >>> scores = [[0.9, 0.8, 0.1], [0.7, 0.6, 0.3]]
        >>> metrics.average_precision(truth, scores).tolist()
        [1.0, 0.5, nan]
    """
    return precision_by_label(read_truth(truth, known), scores)


def mean_average_precision(truth: Any, scores: Any, *, known: Any = None) -> float:
    """mAP: the mean of `average_precision` over the labels that have a true row.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A float in [0, 1]; 0 if no label has a true row.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 0]]
        >>> scores = [[0.9, 0.8, 0.1], [0.7, 0.6, 0.3]]
        >>> metrics.mean_average_precision(truth, scores)  # of 1 and 0.5, without the third label
        0.75
    """
    return mean_of_numbers(average_precision(truth, scores, known=known))


def mean_ranking_loss(truth: Truth, scores: Any) -> float:
    positives = truth.positives_by_row
    pairs = positives * (truth.known_by_row - positives)
    wrong = np.zeros(truth.shape[0])
    for chunk, rows, rivals, true_rivals in _rivals(truth, truth.matching("scores", scores)):
        wrong[chunk] = np.bincount(rows, rivals - true_rivals, len(wrong[chunk]))
    return float(ratio(wrong, pairs).sum() / truth.judged_rows)


def precision_by_label(truth: Truth, scores: Any) -> np.ndarray:
    by_label, sums = truth.transposed(), np.zeros(truth.shape[1])
    scores = transpose(truth.matching("scores", scores))
    for chunk, labels, rivals, true_rivals in _rivals(by_label, scores):
        sums[chunk] = np.bincount(labels, true_rivals / rivals, len(sums[chunk]))
    positives = by_label.positives_by_row
    return np.where(positives > 0, ratio(sums, positives), np.nan)


def mean_of_numbers(values: np.ndarray) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def _rivals(
    truth: Truth, scores: Any
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """For each chunk of rows: its slice, and three numbers for each positive in it.

    They are the positive's row in the chunk, how many known entries of that row score at least as
    high (itself among them), and how many of those are true.
    """
    for chunk, costs in cost_chunks(truth, scores):
        rows, columns = truth.positives[chunk].tocoo().coords
        rows, values = rows.astype(np.int64), costs[rows, columns]
        rivals = _count_up_to(costs, rows, values)
        # A worse score has more rivals, so one sort by (row, rivals) ranks every row's positives.
        offsets = rows * (costs.shape[1] + 1)
        keys = np.sort(offsets + rivals)
        true_rivals = keys.searchsorted(offsets + rivals, "right") - keys.searchsorted(offsets)
        yield chunk, rows, rivals, true_rivals


def _count_up_to(costs: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, the entries of its row that are no greater. May sort `costs`."""
    width, counts = costs.shape[1], np.zeros(len(rows), np.int64)
    if len(rows) * (width + _CALL) < _SORT * costs.size:
        counts[:] = [np.count_nonzero(costs[row] <= x) for row, x in zip(rows, values, strict=True)]
        return counts
    costs.sort(axis=1)
    for bit in reversed(range(width.bit_length())):  # every binary search at once
        trial = np.minimum(counts + (1 << bit), width)
        counts = np.where(costs[rows, trial - 1] <= values, trial, counts)
    return counts
