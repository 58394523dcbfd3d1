"""All that `evaluate` reports, in Python and on the command line."""

from typing import Any

import numpy as np

from fastmlr import metrics


def overall(truth: Any, scores: Any, predicted: Any, known: Any) -> dict[str, float]:
    figures = metrics.summary(truth, scores, predicted, known=known)
    for average in ("micro", "macro"):
        means = metrics.precision_recall_f1(truth, predicted, average=average, known=known)
        figures[f"{average}_precision"] = float(means.precision)
        figures[f"{average}_recall"] = float(means.recall)
    return figures


def per_label(
    names: list[str], truth: Any, scores: Any, predicted: Any, known: Any
) -> dict[str, dict[str, float | None]]:
    """Each label's ap, precision, recall and f1. A label with no true row has no ap."""
    columns = {"ap": metrics.average_precision(truth, scores, known=known)}
    columns |= metrics.precision_recall_f1(truth, predicted, average=None, known=known)._asdict()
    return {
        name: {key: None if np.isnan(x[label]) else float(x[label]) for key, x in columns.items()}
        for label, name in enumerate(names)
    }
