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
    labels = read_truth(truth, known, scores)
    return total_ranking_loss(labels, scores) / labels.judged_rows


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
    return precision_by_label(read_truth(truth, known, scores), scores)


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


def total_ranking_loss(truth: Truth, scores: Any) -> float:
    positives = truth.positives_by_row
    pairs = positives * (truth.known_by_row - positives)
    wrong = np.zeros(truth.shape[0])
    for chunk, rows, rivals in _rivals(truth, truth.matching("scores", scores)):
        false_rivals = rivals - _true_rivals(rows, rivals, truth.shape[1])
        wrong[chunk] = np.bincount(rows, false_rivals, len(wrong[chunk]))
    return float(ratio(wrong, pairs).sum())


def precision_by_label(truth: Truth, scores: Any) -> np.ndarray:
    by_label = truth.transposed()
    found = [
        (labels + chunk.start, rivals)
        for chunk, labels, rivals in _rivals(by_label, transpose(truth.matching("scores", scores)))
    ]
    labels, rivals = map(np.concatenate, zip(*found, strict=True))
    return precision_from_rivals(labels, rivals, truth.shape)


def count_rivals(truth: Truth, scores: Any, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, the known scores in its row that are at least as high. `rows` ascend."""
    rivals = np.zeros(len(rows), np.int64)
    for chunk, costs in cost_chunks(truth, scores):
        part = slice(*rows.searchsorted([chunk.start, chunk.stop]))
        rivals[part] = _count_up_to(costs, rows[part] - chunk.start, -values[part])
    return rivals


def precision_from_rivals(
    labels: np.ndarray, rivals: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """`precision_by_label`, from each positive's label and its rivals in that label's column."""
    sums = np.bincount(labels, _true_rivals(labels, rivals, shape[0]) / rivals, shape[1])
    positives = np.bincount(labels, minlength=shape[1])
    return np.where(positives > 0, ratio(sums, positives), np.nan)


def mean_of_numbers(values: np.ndarray) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def _rivals(truth: Truth, scores: Any) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each chunk of rows: its slice, and two numbers for each positive in it.

    They are the positive's row in the chunk, and how many known entries of that row score at least
    as high (itself among them).
    """
    for chunk, costs in cost_chunks(truth, scores):
        rows, columns = truth.positives[chunk].tocoo().coords
        rows, values = rows.astype(np.int64), costs[rows, columns]
        yield chunk, rows, _count_up_to(costs, rows, values)


def _true_rivals(rows: np.ndarray, rivals: np.ndarray, width: int) -> np.ndarray:
    """How many of each positive's rivals are positives too."""
    # A worse score has more rivals, so one sort by (row, rivals) ranks every row's positives.
    offsets = rows * (width + 1)
    keys = np.sort(offsets + rivals)
    return keys.searchsorted(offsets + rivals, "right") - keys.searchsorted(offsets)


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
