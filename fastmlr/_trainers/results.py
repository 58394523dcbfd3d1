"""The figures that `train` and `evaluate` report, in Python and on the command line."""

from typing import Any

import numpy as np

from fastmlr.metrics._f1 import from_counts
from fastmlr.metrics._ranking import precision_by_label
from fastmlr.metrics._summary import Totals, row_totals
from fastmlr.metrics._truth import read_truth

History = list[dict[str, float]]  # a record for each epoch, whose "epoch" counts from 1


def measure(
    names: list[str], truth: Any, scores: Any, predicted: Any, known: Any, per_class: bool = False
) -> dict[str, Any]:
    """`metrics.summary` with precision and recall. The arrays are [rows, labels].

    `scores` are only ranked, so logits serve too. `per_class` adds that key, with each label's ap,
    precision, recall and f1. A label with no true row has an ap of None.
    """
    labels = read_truth(truth, known)
    scores = labels.matching("scores", scores)
    totals = row_totals(labels, scores, predicted)
    return report(names, totals, precision_by_label(labels, scores), per_class)


def report(
    names: list[str], totals: Totals, average_precisions: np.ndarray, per_class: bool
) -> dict[str, Any]:
    """The result of `measure`, from sums that were gathered elsewhere."""
    figures: dict[str, Any] = totals.summary(average_precisions)
    for average in ("micro", "macro"):
        means = from_counts(totals.counts, average)
        figures[f"{average}_precision"] = means.precision
        figures[f"{average}_recall"] = means.recall
    if per_class:
        columns = {"ap": average_precisions} | from_counts(totals.counts, None)._asdict()
        figures["per_class"] = _per_label(names, columns)
    return figures


def _per_label(
    names: list[str], columns: dict[str, np.ndarray]
) -> dict[str, dict[str, float | None]]:
    return {
        name: {key: None if np.isnan(x[label]) else float(x[label]) for key, x in columns.items()}
        for label, name in enumerate(names)
    }
