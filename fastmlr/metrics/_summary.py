"""The usual metrics together, from one reading of the truth."""

from typing import Any, NamedTuple

import numpy as np

from fastmlr.metrics._f1 import Counts, count_by_label, from_counts
from fastmlr.metrics._ranking import mean_of_numbers, precision_by_label, total_ranking_loss
from fastmlr.metrics._top_k import top_hits
from fastmlr.metrics._truth import Truth, read_truth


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
    labels = read_truth(truth, known, scores)
    scores = labels.matching("scores", scores)
    return row_totals(labels, scores, predicted).summary(precision_by_label(labels, scores))


class Totals(NamedTuple):
    """Sums over rows."""

    counts: Counts
    hits_by_rank: np.ndarray  # [5], the true labels at each of the first ranks
    ranking_loss: float
    rows: int  # those with a known label

    def summary(self, average_precisions: np.ndarray) -> dict[str, float]:
        precisions = {k: int(self.hits_by_rank[:k].sum()) / (k * self.rows) for k in (1, 3, 5)}
        return {
            "micro_f1": from_counts(self.counts, "micro").f1,
            "macro_f1": from_counts(self.counts, "macro").f1,
            **{f"precision_at_{k}": value for k, value in precisions.items()},
            "one_error": 1 - precisions[1],
            "ranking_loss": self.ranking_loss / self.rows,
            "map": mean_of_numbers(average_precisions),
        }


def row_totals(truth: Truth, scores: Any, predicted: Any) -> Totals:
    counts, ranks = count_by_label(truth, predicted), top_hits(truth, scores, 5)[1]
    hits = np.bincount(ranks, minlength=5)
    return Totals(counts, hits, total_ranking_loss(truth, scores), truth.judged_rows)
