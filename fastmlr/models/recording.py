"""Known labels need not be a fair sample: a positive is often likelier to be recorded.

If it is f times as likely as a negative, the odds that a model learns are f times too high. That
shows without any truth, as its high scores then fall on known entries more often than its low ones.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import expit

from fastmlr.labels import Known, LabelMatrix

_DOUBT = 2.5  # standard errors, within which a difference passes for chance
_MOST_COMPLETED = 2**28  # entries


def only_positives(labels: LabelMatrix) -> np.ndarray:
    """The labels of which, unlike the others, little but the positives was recorded."""
    positives, known = labels.positives.sum(axis=0), labels.known.by_label()
    negatives = known - positives
    lacking = (20 * negatives < positives) & (20 * (negatives + 1) <= negatives.mean())
    usual = known[~lacking].mean()  # a label that is known as often as that is simply common
    is_apart = abs(known - usual) > _DOUBT * usual**0.5
    return np.flatnonzero(lacking & is_apart & (known < labels.shape[0]))


def completed(labels: LabelMatrix, columns: np.ndarray) -> LabelMatrix:
    """With the unknown entries of those labels as negatives."""
    (rows, width), listed = labels.shape, labels.known.listed
    chosen = sparse.csr_array(np.isin(np.arange(width), columns)[None])
    if labels.known.lists_unknown:
        return replace(labels, known=Known.of(listed > listed.multiply(chosen), True))
    if rows * len(columns) > _MOST_COMPLETED:
        raise ValueError(f"Y must have known negatives of each label; {len(columns):,} lack them")
    return replace(labels, known=Known.of(listed + chosen[np.zeros(rows, int)]))


def favour(
    labels: LabelMatrix, judged: LabelMatrix, columns: np.ndarray, logits: np.ndarray
) -> float:
    """f, from the `logits` at the `columns` [rows, k] of some `judged` rows of all the `labels`.

    It is the f at which the known entries, each weighted by how many it stands for, have the same
    sum of scores as all entries. Labels may differ in how often they are known.
    """
    if labels.known.all():
        return 1
    places = np.indices(columns.shape)[0].ravel(), columns.ravel()
    known, true = (x.at(*places).reshape(columns.shape) for x in (judged.known, judged))
    positives = labels.positives.sum(axis=0, dtype=float)
    negatives = labels.known.by_label() - positives
    counted, listings = (negatives > 0)[columns], np.bincount(places[1]).clip(1)

    def stood_for(log_f: float) -> np.ndarray:
        """By a known negative of each label. A positive stands for 1 / f of that."""
        return labels.shape[0] / np.maximum(positives / np.exp(log_f) + negatives, 1)

    def surplus(log_f: float, scores: np.ndarray) -> tuple[float, float]:
        """The weighted scores less all scores; and that in standard errors over the rows."""
        weights = stood_for(log_f)[columns] * known / np.exp(log_f * true)
        rows = np.sum((weights - 1) * counted * scores, axis=1)
        return rows.sum(), rows.sum() / max(rows.std() * len(rows) ** 0.5, 1e-9)

    def chances(log_f: float) -> np.ndarray:
        """Less each label's mean, which would add the noise of how many entries are known."""
        scores = expit(logits - log_f)
        return scores - (np.bincount(places[1], scores.ravel()) / listings)[columns]

    if abs(errors := surplus(0, chances(0))[1]) <= _DOUBT:
        return 1
    near, far, favoured = 0.0, 16 * np.sign(errors), positives if errors > 0 else negatives
    for _ in range(12):
        middle = (near + far) / 2
        is_possible = stood_for(middle) @ favoured / np.exp(max(middle, 0)) >= favoured.sum()
        is_short = is_possible and surplus(middle, chances(middle))[0] * errors > 0
        near, far = (middle, far) if is_short else (near, middle)
    # Where someone checked the likely entries, the negatives among those are known too. No f
    # explains that, and the odds are right as they are. Ranks show it, as most negatives score low.
    ranks = logits.ravel().argsort().argsort().reshape(logits.shape) / logits.size
    ranks -= 0.5 * logits.shape[1] / labels.shape[1]  # which centres them where all are listed
    left, left_errors = surplus(near, ranks)
    if abs(left_errors) > _DOUBT and left / surplus(0, ranks)[0] > 1 / 3:
        return 1
    return float(np.exp(near * (1 - (_DOUBT / errors) ** 4)))
