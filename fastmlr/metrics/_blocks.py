"""The totals of `summary` for scores that are too many to hold, and come some rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from fastmlr.labels import LabelMatrix
from fastmlr.metrics._f1 import Counts
from fastmlr.metrics._ranking import count_rivals, precision_by_label, precision_from_rivals
from fastmlr.metrics._summary import Totals, row_totals
from fastmlr.metrics._truth import Truth, read_truth

_BLOCK = 1 << 25  # scores that are held at a time

Answer = Callable[[slice], tuple[np.ndarray, np.ndarray]]  # some rows' scores and 0/1 predictions


def totals_in_blocks(labels: LabelMatrix, answer: Answer) -> tuple[Totals, np.ndarray]:
    """With each label's average precision.

    Average precision ranks a label's rows against each other. With several blocks, `answer` is
    therefore called twice for each: for the positives' scores, and to count what outscores them.
    """
    positives = labels.positives
    step = max(1, _BLOCK // positives.shape[1])

    def blocks() -> Iterator[tuple[Truth, np.ndarray, np.ndarray]]:
        for top in range(0, positives.shape[0], step):
            rows = slice(top, top + step)
            if (known := labels.known[rows]).count():
                yield read_truth(positives[rows], known), *answer(rows)

    if step >= positives.shape[0]:
        ((truth, scores, predicted),) = blocks()
        return row_totals(truth, scores, predicted), precision_by_label(truth, scores)

    parts, theirs = [], []
    for truth, scores, predicted in blocks():
        parts.append(row_totals(truth, scores, predicted))
        parts = [_added(*parts)]
        theirs.append(scores[truth.positives.tocoo().coords])
    order = np.argsort(positives.indices, kind="stable")
    columns, values = positives.indices[order].astype(np.int64), np.concatenate(theirs)[order]
    rivals = np.zeros(len(columns), np.int64)
    for truth, scores, _ in blocks():
        rivals += count_rivals(truth.transposed(), scores.T, columns, values)
    return parts[0], precision_from_rivals(columns, rivals, positives.shape)


def _added(*parts: Totals) -> Totals:
    counts, hits, losses, rows = zip(*parts, strict=True)
    return Totals(Counts(*np.sum(counts, axis=0)), np.sum(hits, axis=0), sum(losses), sum(rows))
