"""Multi-label metrics, as fractions in [0, 1].

Each takes 0/1 `truth` and then 0/1 predictions or real scores, all [rows, labels], as NumPy, SciPy
sparse, pandas or torch arrays. Entries where the optional mask `known` is false are left out, and
a row or label with no known entry is left out of a mean.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from fastmlr._core import checks

__all__ = [
    "average_precision",
    "macro_f1",
    "mean_average_precision",
    "micro_f1",
    "ndcg_at_k",
    "one_error",
    "precision_at_k",
    "precision_recall_f1",
    "ranking_loss",
    "summary",
]

_CHUNK = 1 << 20  # entries that are copied or made dense at a time
# In units of one vectorised comparison: a call into NumPy, and sorting per entry.
_CALL, _SORT = 10_000, 40


class PrecisionRecallF1(NamedTuple):
    precision: Any
    recall: Any
    f1: Any


def precision_recall_f1(
    truth: Any, predicted: Any, *, average: str | None = "micro", known: Any = None
) -> PrecisionRecallF1:
    """Pooled ("micro"), averaged over labels ("macro") or per label (None). 0 / 0 counts as 0."""
    if average is not None:
        checks.choice("average", average, ("micro", "macro"))
    return _from_counts(_counts(_truth(truth, known), predicted), average)


def micro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    return float(precision_recall_f1(truth, predicted, known=known).f1)


def macro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    """A label with no true and no predicted positives counts as 0."""
    return float(precision_recall_f1(truth, predicted, average="macro", known=known).f1)


def precision_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """The true labels among each row's k best, over k. Ties go to the lower index."""
    k, labels = checks.integer("k", k, 1), _truth(truth, known)
    return len(_hits(labels, scores, k)[0]) / (k * labels.judged_rows)


def one_error(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The share of rows whose best label is not a true one."""
    return 1 - precision_at_k(truth, scores, 1, known=known)


def ndcg_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """A row with no true label counts as 0. Ties go to the lower index."""
    k, labels = checks.integer("k", k, 1), _truth(truth, known)
    rows, ranks = _hits(labels, scores, k)
    discounts = 1 / np.log2(np.arange(min(k, labels.shape[1])) + 2)
    ideal = discounts.cumsum()[np.minimum(labels.positives_by_row[rows], len(discounts)) - 1]
    return min(float((discounts[ranks] / ideal).sum() / labels.judged_rows), 1.0)


def ranking_loss(truth: Any, scores: Any, *, known: Any = None) -> float:
    """Each row's share of (true, false) label pairs that are tied or in the wrong order."""
    return _ranking_loss(_truth(truth, known), scores)


def average_precision(truth: Any, scores: Any, *, known: Any = None) -> np.ndarray:
    """One value per label, not interpolated; NaN for a label with no true row."""
    return _average_precision(_truth(truth, known), scores)


def mean_average_precision(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The mean over the labels that have a true row; 0 if none has."""
    return _mean_of_numbers(average_precision(truth, scores, known=known))


def summary(truth: Any, scores: Any, predicted: Any, *, known: Any = None) -> dict[str, float]:
    """The figures of a run's metrics.json."""
    labels = _truth(truth, known)
    scores = labels.matching("scores", scores)
    counts, (_, ranks) = _counts(labels, predicted), _hits(labels, scores, 5)
    precisions = {k: int((ranks < k).sum()) / (k * labels.judged_rows) for k in (1, 3, 5)}
    return {
        "micro_f1": _from_counts(counts, "micro").f1,
        "macro_f1": _from_counts(counts, "macro").f1,
        **{f"precision_at_{k}": value for k, value in precisions.items()},
        "one_error": 1 - precisions[1],
        "ranking_loss": _ranking_loss(labels, scores),
        "map": _mean_of_numbers(_average_precision(labels, scores)),
    }


class _Truth(NamedTuple):
    positives: sparse.csr_array  # the known ones
    known: Any  # None where all are
    known_by_row: np.ndarray
    known_by_label: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.positives.shape

    @property
    def judged_rows(self) -> int:
        return int(np.count_nonzero(self.known_by_row))

    @property
    def positives_by_row(self) -> np.ndarray:
        return np.diff(self.positives.indptr).astype(np.int64)

    def transposed(self) -> "_Truth":
        known = None if self.known is None else _transposed(self.known)
        return _Truth(_transposed(self.positives), known, self.known_by_label, self.known_by_row)

    def matching(self, name: str, array: Any) -> Any:
        return _matrix(name, array, self.shape)


class _Counts(NamedTuple):
    """Each is [labels]."""

    hits: np.ndarray
    guesses: np.ndarray
    positives: np.ndarray
    known: np.ndarray


def _counts(truth: _Truth, predicted: Any) -> _Counts:
    predicted, width = truth.matching("predicted", predicted), truth.shape[1]
    hits, guesses = np.zeros((2, width), np.int64)
    for rows, ones in _ones("predicted", predicted, truth.known):
        guesses += np.bincount(ones.indices, minlength=width)
        hits += np.bincount(ones.multiply(truth.positives[rows]).indices, minlength=width)
    positives = np.bincount(truth.positives.indices, minlength=width)
    return _Counts(hits, guesses, positives, truth.known_by_label)


def _from_counts(counts: _Counts, average: str | None) -> PrecisionRecallF1:
    hits, guesses, positives = (x.sum() if average == "micro" else x for x in counts[:3])
    scores = _ratio(hits, guesses), _ratio(hits, positives), _ratio(2 * hits, guesses + positives)
    if average is None:
        return PrecisionRecallF1(*scores)
    judged = counts.known > 0 if average == "macro" else True
    return PrecisionRecallF1(*(float(x.mean(where=judged)) for x in scores))


def _hits(truth: _Truth, scores: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and rank, from 0, of each true label that is among its row's k best."""
    k, found = min(k, truth.shape[1]), []
    for chunk, costs in _costs(truth, truth.matching("scores", scores)):
        # A row with fewer than k known labels has NaN as its k-th, and keeps them all.
        limit = np.fmin(np.partition(costs, k - 1, axis=1)[:, k - 1, None], np.inf)
        best = costs <= limit
        if np.count_nonzero(best) > np.minimum(truth.known_by_row[chunk], k).sum():
            tied = costs == limit
            room = k - (costs < limit).sum(axis=1, keepdims=True)
            best &= ~tied | (tied.cumsum(axis=1, dtype=np.int32) <= room)
        rows, columns = np.divmod(np.flatnonzero(best), costs.shape[1])
        columns = columns[np.lexsort((costs[rows, columns], rows))]
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        true = truth.positives[chunk].toarray()[rows, columns]
        found.append(np.stack([rows[true] + chunk.start, ranks[true]]))
    rows, ranks = np.concatenate(found, axis=1)
    return rows, ranks


def _ranking_loss(truth: _Truth, scores: Any) -> float:
    positives = truth.positives_by_row
    pairs = positives * (truth.known_by_row - positives)
    wrong = np.zeros(truth.shape[0])
    for chunk, rows, rivals, true_rivals in _rivals(truth, truth.matching("scores", scores)):
        wrong[chunk] = np.bincount(rows, rivals - true_rivals, len(wrong[chunk]))
    return float(_ratio(wrong, pairs).sum() / truth.judged_rows)


def _average_precision(truth: _Truth, scores: Any) -> np.ndarray:
    by_label, sums = truth.transposed(), np.zeros(truth.shape[1])
    scores = _transposed(truth.matching("scores", scores))
    for chunk, labels, rivals, true_rivals in _rivals(by_label, scores):
        sums[chunk] = np.bincount(labels, true_rivals / rivals, len(sums[chunk]))
    positives = by_label.positives_by_row
    return np.where(positives > 0, _ratio(sums, positives), np.nan)


def _rivals(
    truth: _Truth, scores: Any
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """For each positive of a chunk: its row, and the known and true entries there as high as it."""
    for chunk, costs in _costs(truth, scores):
        rows, columns = truth.positives[chunk].tocoo().coords
        rows, values = rows.astype(np.int64), costs[rows, columns]
        rivals = _count_up_to(costs, rows, values)
        # Within a row, the counts are in the order of the values.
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


def _costs(truth: _Truth, scores: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Copies of chunks of rows, negated and NaN where unknown: ascending order is best first."""
    dtype = np.promote_types(scores.dtype, np.float32)
    for rows in _chunks(truth.shape):
        part = _dense(scores[rows])
        costs = np.empty(part.shape, dtype)
        step = part.shape[1] if part.flags.c_contiguous else 256  # transposes in cache-sized tiles
        for start in range(0, part.shape[1], step):
            tile = np.s_[:, start : start + step]
            np.negative(part[tile], out=costs[tile], dtype=dtype)
        known = True if truth.known is None else _dense(truth.known[rows]) != 0
        if np.isnan(costs.min()) and (np.isnan(costs) & known).any():
            raise ValueError("scores must hold numbers, got NaN")
        yield rows, costs if known is True else np.where(known, costs, np.nan)


def _truth(truth: Any, known: Any) -> _Truth:
    truth = _matrix("truth", truth)
    height, width = truth.shape
    by_row, by_label = np.full(height, width), np.full(width, height)
    if known is not None:
        known = _matrix("known", known, truth.shape)
        if not sparse.issparse(known) and not any(known.strides) and known[0, 0] == 1:
            known = None  # a broadcast True, which may stand for billions of entries
    if known is not None:
        by_label[:] = 0
        for rows in _chunks(truth.shape):
            mask = _binary("known", _dense(known[rows]))
            by_row[rows] = mask.sum(axis=1)
            by_label += mask.sum(axis=0)
        if not by_row.any():
            raise ValueError("known must be true somewhere, but every label is unknown")
    positives = sparse.vstack([ones for _, ones in _ones("truth", truth, known)], format="csr")
    return _Truth(positives, None if by_row.min() == width else known, by_row, by_label)


def _ones(name: str, matrix: Any, known: Any) -> Iterator[tuple[slice, sparse.csr_array]]:
    """The known entries of a 0/1 matrix that are 1, in chunks of rows."""
    whole = sparse.issparse(matrix) and known is None
    for chunk in [slice(None)] if whole else _chunks(matrix.shape):
        part = matrix[chunk]
        if sparse.issparse(part):
            cells = part.tocoo()
            (rows, columns), values = cells.coords, cells.data
        else:
            rows, columns = np.divmod(np.flatnonzero(part != 0), part.shape[1])
            values = part[rows, columns]
        if known is not None:
            values = np.where(_dense(known[chunk])[rows, columns], values, False)
        ones = _binary(name, values)
        yield chunk, sparse.csr_array((ones[ones], (rows[ones], columns[ones])), part.shape)


def _binary(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype != bool and (wrong := array[(array != 0) & (array != 1)]).size:
        raise ValueError(f"{name} must hold only 0 and 1, got {wrong[0]}")
    return array.astype(bool, copy=False)


def _matrix(name: str, array: Any, shape: tuple[int, int] | None = None) -> Any:
    """An ndarray or csr_array, on the same memory where that can be."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        array = array.float() if array.dtype == torch.bfloat16 else array
        if array.layout != torch.strided and array.ndim == 2:
            cells = array.to_sparse_coo().coalesce()
            values = cells.values().to(torch.promote_types(cells.dtype, torch.float32))
            array = sparse.coo_array((values.numpy(), tuple(cells.indices().numpy())), cells.shape)
        else:
            array = array.to_dense().resolve_neg().numpy()
    if not sparse.issparse(array):
        frame, array = array, np.asarray(array)
        if array.dtype == object and hasattr(frame, "to_numpy"):  # mixed or nullable columns
            array = frame.to_numpy(float, na_value=np.nan)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have truth's shape {shape}, got {array.shape}")
    if array.ndim != 2 or 0 in array.shape:
        raise ValueError(f"{name} must have a non-empty shape [rows, labels], got {array.shape}")
    if sparse.issparse(array):
        array = sparse.csr_array(array)
        if not array.has_canonical_format:
            array = array.copy()
            array.sum_duplicates()
    return array


def _chunks(shape: tuple[int, int]) -> list[slice]:
    step = max(1, _CHUNK // shape[1])
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _transposed(matrix: Any) -> Any:
    return matrix.T.tocsr() if sparse.issparse(matrix) else matrix.T


def _ratio(numerator: Any, denominator: Any) -> np.ndarray:
    return np.asarray(numerator / np.where(denominator == 0, 1, denominator))


def _mean_of_numbers(values: np.ndarray) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))
