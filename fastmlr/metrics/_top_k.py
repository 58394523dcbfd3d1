"""Metrics of each row's k best labels, which need no full sort."""

from typing import Any

import numpy as np
from scipy import sparse

from fastmlr._core import checks
from fastmlr.labels import Known, entries_at
from fastmlr.metrics._truth import Truth, cost_chunks, read_truth


def precision_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """P@k: the share of each row's k best labels that are true. Ties go to the lower index.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        k: how many of each row's best labels count, at least 1.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        The mean over rows. The divisor is k even for a row with fewer true or known labels.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> scores = [[0.9, 0.2, 0.1], [0.7, 0.6, 0.3]]
        >>> metrics.precision_at_k(truth, scores, 2)  # one of the best two in each row
        0.5
    """
    k, labels = checks.integer("k", k, 1), read_truth(truth, known, scores)
    return len(top_hits(labels, scores, k)[0]) / (k * labels.judged_rows)


def one_error(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The share of rows whose best label is not a true one: 1 − P@1. Lower is better.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A float in [0, 1]. A row with no true label is an error. Ties go to the lower index.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> scores = [[0.9, 0.2, 0.1], [0.7, 0.6, 0.3]]
        >>> metrics.one_error(truth, scores)
        0.5
        >>> metrics.one_error(truth, scores, known=[[1, 1, 1], [0, 1, 1]])  # the 0.7 is not ranked
        0.0
    """
    return 1 - precision_at_k(truth, scores, 1, known=known)


def ndcg_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """nDCG@k: how early each row's true labels come among its k best.

    A true label at rank r, counted from 1, gains 1 / log₂(r + 1). A row's gains are divided by
    those of its best possible order. Ties go to the lower index.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        k: how many of each row's best labels count, at least 1.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        The mean over rows, in [0, 1]. A row with no true label counts as 0.

    Example:
        >>> from fastmlr import metrics
        >>> metrics.ndcg_at_k([[0, 0, 1]], [[0.9, 0.5, 0.2]], 3)  # at rank 3: 1 / log₂ 4
        0.5
    """
    k, labels = checks.integer("k", k, 1), read_truth(truth, known, scores)
    rows, ranks, _ = top_hits(labels, scores, k)
    discounts = rank_discounts(min(k, labels.shape[1]))
    ideal = discounts.cumsum()[np.minimum(labels.positives_by_row[rows], len(discounts)) - 1]
    return min(float((discounts[ranks] / ideal).sum() / labels.judged_rows), 1.0)


def rank_discounts(k: int) -> np.ndarray:
    return 1 / np.log2(np.arange(k) + 2)


def top_hits(truth: Truth, scores: Any, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, rank from 0, and column of each true label that is among its row's k best."""
    k, found = min(k, truth.shape[1]), []
    scores = truth.matching("scores", scores)
    if sparse.issparse(scores) and (hits := _stored_hits(truth, scores, k)) is not None:
        return hits
    for chunk, costs in cost_chunks(truth, scores):
        # A row with fewer than k known labels has NaN as its k-th, and keeps them all.
        limit = np.fmin(np.partition(costs, k - 1, axis=1)[:, k - 1, None], np.inf)
        best = costs <= limit
        if np.count_nonzero(best) > np.minimum(truth.known_by_row[chunk], k).sum():
            # Too many tie with the k-th, so keep as many of the first as there is room for.
            tied = costs == limit
            room = k - (costs < limit).sum(axis=1, keepdims=True)
            best &= ~tied | (tied.cumsum(axis=1, dtype=np.int32) <= room)
        rows, columns = np.divmod(np.flatnonzero(best), costs.shape[1])
        columns = columns[np.lexsort((costs[rows, columns], rows))]
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        true = truth.positives[chunk].toarray()[rows, columns]
        found.append(np.stack([rows[true] + chunk.start, ranks[true], columns[true]]))
    rows, ranks, columns = np.concatenate(found, axis=1)
    return rows, ranks, columns


def _stored_hits(
    truth: Truth, scores: sparse.csr_array, k: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """`top_hits` at the cost of the stored scores. None unless each row knows k above 0."""
    if np.isnan(scores.data).any():
        return None
    entries = scores.tocoo()
    (rows, columns), kept = entries.coords, entries.data > 0
    if isinstance(truth.known, Known):
        kept &= truth.known.at(rows, columns)
    elif truth.known is not None:
        kept &= truth.known[rows, columns] != 0
    rows, columns, values = rows[kept], columns[kept], entries.data[kept]
    if (np.bincount(rows, minlength=truth.shape[0]) < np.minimum(truth.known_by_row, k)).any():
        return None
    columns = columns[np.lexsort((-values.astype(np.float64), rows))]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    true = (ranks < k) & entries_at(truth.positives, rows, columns)
    return rows[true], ranks[true], columns[true]
