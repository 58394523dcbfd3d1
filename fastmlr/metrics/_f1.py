"""Metrics of 0/1 predictions, which follow from three counts for each label."""

from typing import Any, NamedTuple

import numpy as np

from fastmlr._core import checks
from fastmlr.metrics._arrays import ratio
from fastmlr.metrics._truth import Truth, known_ones, read_truth


class PrecisionRecallF1(NamedTuple):
    """What `precision_recall_f1` returns: three floats or, per label, three arrays [labels].

    Attributes:
        precision: the share of the predicted positives that are true.
        recall: the share of the true positives that are predicted.
        f1: their harmonic mean. A macro F1 is the mean of the labels' own.

    Example:
        >>> from fastmlr import metrics
        >>> result = metrics.precision_recall_f1([[1, 1, 1, 1]], [[1, 0, 0, 0]])
        >>> precision, recall, f1 = result
        >>> precision, result.recall
        (1.0, 0.25)
    """

    precision: Any
    recall: Any
    f1: Any


PrecisionRecallF1.__module__ = "fastmlr.metrics"  # so that pickles name the public place


def precision_recall_f1(
    truth: Any, predicted: Any, *, average: str | None = "micro", known: Any = None
) -> PrecisionRecallF1:
    """Precision, recall and F1 of predicted labels. 0 / 0 counts as 0.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        predicted: 0/1 [rows, labels].
        average: "micro" pools all entries, "macro" averages the labels' own figures, and None
            keeps them apart.
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A named tuple (precision, recall, f1) of floats or, with `average=None`, of arrays [labels].

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> predicted = [[1, 0, 0], [1, 1, 0]]
        >>> metrics.precision_recall_f1(truth, predicted, average=None).precision.tolist()
        [0.5, 1.0, 0.0]
        >>> metrics.precision_recall_f1(truth, predicted, average="macro").precision
        0.5
    """
    if average is not None:
        checks.choice("average", average, ("micro", "macro"))
    return from_counts(count_by_label(read_truth(truth, known, predicted), predicted), average)


def micro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    """F1 over all entries together, so that frequent labels weigh most.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        predicted: 0/1 [rows, labels].
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        2 · hits / (predicted positives + true positives), or 0 if there are none of either.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> predicted = [[1, 0, 0], [1, 1, 0]]
        >>> round(metrics.micro_f1(truth, predicted), 3)
        0.667
        >>> metrics.micro_f1(truth, predicted, known=[[1, 1, 1], [0, 1, 1]])  # hides a wrong guess
        0.8
    """
    return float(precision_recall_f1(truth, predicted, known=known).f1)


def macro_f1(truth: Any, predicted: Any, *, known: Any = None) -> float:
    """The mean of the labels' own F1, so that a rare label weighs as much as a frequent one.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        predicted: 0/1 [rows, labels].
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        A float in [0, 1]. A label with no true and no predicted positive counts as 0, and a label
        with no known entry is left out.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> predicted = [[1, 0, 0], [1, 1, 0]]
        >>> round(metrics.macro_f1(truth, predicted), 3)  # the mean of 2/3, 1 and 0
        0.556
    """
    return float(precision_recall_f1(truth, predicted, average="macro", known=known).f1)


class Counts(NamedTuple):
    """Each is [labels]."""

    hits: np.ndarray
    guesses: np.ndarray
    positives: np.ndarray
    known: np.ndarray


def count_by_label(truth: Truth, predicted: Any) -> Counts:
    predicted, width = truth.matching("predicted", predicted), truth.shape[1]
    hits, guesses = np.zeros((2, width), np.int64)
    for rows, ones in known_ones("predicted", predicted, truth.known):
        guesses += np.bincount(ones.indices, minlength=width)
        hits += np.bincount(ones.multiply(truth.positives[rows]).indices, minlength=width)
    positives = np.bincount(truth.positives.indices, minlength=width)
    return Counts(hits, guesses, positives, truth.known_by_label)


def from_counts(counts: Counts, average: str | None) -> PrecisionRecallF1:
    hits, guesses, positives = (x.sum() if average == "micro" else x for x in counts[:3])
    scores = ratio(hits, guesses), ratio(hits, positives), ratio(2 * hits, guesses + positives)
    if average is None:
        return PrecisionRecallF1(*scores)
    judged = counts.known > 0 if average == "macro" else True
    return PrecisionRecallF1(*(float(x.mean(where=judged)) for x in scores))
