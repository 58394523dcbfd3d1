"""The figures that `train` and `evaluate` report, in Python and on the command line."""

from typing import Any

import numpy as np

from fastmlr import metrics

History = list[dict[str, float]]  # a record for each epoch, whose "epoch" counts from 1


def measure(
    names: list[str], truth: Any, scores: Any, predicted: Any, known: Any, per_class: bool = False
) -> dict[str, Any]:
    """`metrics.summary` with precision and recall. The arrays are [rows, labels].

    `scores` are only ranked, so logits serve too. `per_class` adds that key, with each label's ap,
    precision, recall and f1. A label with no true row has an ap of None.
    """
    figures: dict[str, Any] = metrics.summary(truth, scores, predicted, known=known)
    for average in ("micro", "macro"):
        means = metrics.precision_recall_f1(truth, predicted, average=average, known=known)
        figures[f"{average}_precision"] = float(means.precision)
        figures[f"{average}_recall"] = float(means.recall)
    if per_class:
        figures["per_class"] = _per_label(names, truth, scores, predicted, known)
    return figures


def _per_label(
    names: list[str], truth: Any, scores: Any, predicted: Any, known: Any
) -> dict[str, dict[str, float | None]]:
    columns = {"ap": metrics.average_precision(truth, scores, known=known)}
    columns |= metrics.precision_recall_f1(truth, predicted, average=None, known=known)._asdict()
    return {
        name: {key: None if np.isnan(x[label]) else float(x[label]) for key, x in columns.items()}
        for label, name in enumerate(names)
    }
