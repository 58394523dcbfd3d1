"""Multi-label metrics, as fractions in [0, 1].

Each takes 0/1 `truth` and then 0/1 predictions or real scores, all [rows, labels], as NumPy, SciPy
sparse, pandas or torch arrays. Entries where the optional mask `known` is false are left out.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from fastmlr import _checks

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


class PrecisionRecallF1(NamedTuple):
    precision: Any
    recall: Any
    f1: Any


def precision_recall_f1(
    truth: Any, predicted: Any, *, average: str | None = "micro", known: Any = None
) -> PrecisionRecallF1:
    """Pooled ("micro"), averaged over labels ("macro") or per label (None). 0 / 0 counts as 0."""
    if average is not None:
        _checks.choice("average", average, ("micro", "macro"))
    truth, predicted, known = _prepare(truth, "predicted", predicted, known)
    predicted = _binary("predicted", predicted) & known
    axis = None if average == "micro" else 0
    hits, guesses, positives = (x.sum(axis=axis) for x in (truth & predicted, predicted, truth))
    scores = _ratio(hits, guesses), _ratio(hits, positives), _ratio(2 * hits, guesses + positives)
    return PrecisionRecallF1(*(scores if average is None else (float(x.mean()) for x in scores)))


def micro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    return float(precision_recall_f1(truth, predicted, known=known).f1)


def macro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    """A label with no true and no predicted positives counts as 0."""
    return float(precision_recall_f1(truth, predicted, average="macro", known=known).f1)


def precision_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """The true labels among each row's k best, over k. Ties go to the lower index."""
    return float(_hits_at_k(truth, scores, k, known)[0].sum(axis=1).mean() / k)


def one_error(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The share of rows whose best label is not a true one."""
    return 1 - precision_at_k(truth, scores, 1, known=known)


def ndcg_at_k(truth: Any, scores: Any, k: int, *, known: Any = None) -> float:
    """A row with no true label counts as 0."""
    hits, positives = _hits_at_k(truth, scores, k, known)
    ranks = np.arange(hits.shape[1])
    discounts = 1 / np.log2(ranks + 2)
    return float(_ratio(hits @ discounts, (ranks < positives[:, None]) @ discounts).mean())


def ranking_loss(truth: Any, scores: Any, *, known: Any = None) -> float:
    """Each row's share of (true, false) label pairs that are tied or in the wrong order."""
    truth, scores, known = _prepare(truth, "scores", scores, known)
    losses = [
        _at_least(row[seen & ~true], row[true]).sum() / max(true.sum() * (seen & ~true).sum(), 1)
        for true, row, seen in zip(truth, scores, known, strict=True)
    ]
    return float(np.mean(losses))


def average_precision(truth: Any, scores: Any, *, known: Any = None) -> np.ndarray:
    """One value per label, not interpolated; NaN for a label with no true row."""
    truth, scores, known = _prepare(truth, "scores", scores, known)
    values = np.full(truth.shape[1], np.nan)
    for label in np.flatnonzero(truth.any(axis=0)):
        true, seen = scores[truth[:, label], label], scores[known[:, label], label]
        values[label] = np.mean(_at_least(true, true) / _at_least(seen, true))
    return values


def mean_average_precision(truth: Any, scores: Any, *, known: Any = None) -> float:
    """The mean over the labels that have a true row; 0 if none has."""
    values = average_precision(truth, scores, known=known)
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def summary(truth: Any, scores: Any, predicted: Any, *, known: Any = None) -> dict[str, float]:
    """The figures of a run's metrics.json."""
    truth, scores, known = _prepare(truth, "scores", scores, known)
    return {
        "micro_f1": micro_f1(truth, predicted, known=known),
        "macro_f1": macro_f1(truth, predicted, known=known),
        **{f"precision_at_{k}": precision_at_k(truth, scores, k, known=known) for k in (1, 3, 5)},
        "one_error": one_error(truth, scores, known=known),
        "ranking_loss": ranking_loss(truth, scores, known=known),
        "map": mean_average_precision(truth, scores, known=known),
    }


def _hits_at_k(truth: Any, scores: Any, k: int, known: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of the k best known labels is true, and each row's count of true labels."""
    k = _checks.integer("k", k, 1)
    truth, scores, known = _prepare(truth, "scores", scores, known)
    order = np.argsort(np.where(known, -scores.astype(np.float64), np.nan), axis=1, kind="stable")
    return np.take_along_axis(truth, order[:, :k], axis=1), truth.sum(axis=1)


def _at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def _ratio(numerator: Any, denominator: Any) -> np.ndarray:
    return np.asarray(numerator / np.where(denominator == 0, 1, denominator))


def _prepare(
    truth: Any, name: str, other: Any, known: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boolean truth (false where unknown), the other array, and the boolean mask."""
    truth, other = _dense(truth), _dense(other)
    if truth.ndim != 2 or truth.size == 0:
        raise ValueError(f"truth must have a non-empty shape [rows, labels], got {truth.shape}")
    known = np.ones(truth.shape, bool) if known is None else _binary("known", _dense(known))
    for argument, array in ((name, other), ("known", known)):
        if array.shape != truth.shape:
            raise ValueError(f"{argument} must have truth's shape {truth.shape}, got {array.shape}")
    if np.isnan(other).any():
        raise ValueError(f"{name} must hold numbers, got NaN")
    return _binary("truth", np.where(known, truth, False)), other, known


def _binary(name: str, array: np.ndarray) -> np.ndarray:
    wrong = array[(array != 0) & (array != 1)]
    if wrong.size:
        raise ValueError(f"{name} must hold only 0 and 1, got {wrong[0]}")
    return array.astype(bool, copy=False)


def _dense(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense()
        array = array.float() if array.dtype == torch.bfloat16 else array
        return array.numpy()
    return array.toarray() if hasattr(array, "toarray") else np.asarray(array)
