"""The usual metrics together, from one reading of the truth."""

from typing import Any

from fastmlr.metrics._f1 import count_by_label, from_counts
from fastmlr.metrics._ranking import mean_of_numbers, mean_ranking_loss, precision_by_label
from fastmlr.metrics._top_k import top_hits
from fastmlr.metrics._truth import read_truth


def summary(truth: Any, scores: Any, predicted: Any, *, known: Any = None) -> dict[str, float]:
    """The usual figures of a run, as in its metrics.json, in one call.

    Args:
        truth: 0/1 [rows, labels]; a NumPy, SciPy sparse, pandas or torch array, like the others.
        scores: real numbers [rows, labels]; a higher one means a likelier label.
        predicted: 0/1 [rows, labels].
        known: a boolean mask [rows, labels]. Entries where it is false are left out.

    Returns:
        Floats under the keys micro_f1, macro_f1, precision_at_1, precision_at_3, precision_at_5,
        one_error, ranking_loss and map.

    Example:
        >>> from fastmlr import metrics
        >>> truth = [[1, 0, 0], [0, 1, 1]]
        >>> scores = [[0.9, 0.2, 0.1], [0.7, 0.6, 0.3]]
        >>> figures = metrics.summary(truth, scores, [[1, 0, 0], [1, 1, 0]])
        >>> round(figures["micro_f1"], 3), figures["precision_at_1"], figures["map"]
        (0.667, 0.5, 1.0)
    """
    labels = read_truth(truth, known)
    scores = labels.matching("scores", scores)
    counts, ranks = count_by_label(labels, predicted), top_hits(labels, scores, 5)[1]
    precisions = {k: int((ranks < k).sum()) / (k * labels.judged_rows) for k in (1, 3, 5)}
    return {
        "micro_f1": from_counts(counts, "micro").f1,
        "macro_f1": from_counts(counts, "macro").f1,
        **{f"precision_at_{k}": value for k, value in precisions.items()},
        "one_error": 1 - precisions[1],
        "ranking_loss": mean_ranking_loss(labels, scores),
        "map": mean_of_numbers(precision_by_label(labels, scores)),
    }
