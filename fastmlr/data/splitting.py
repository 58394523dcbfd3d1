"""Choosing test rows so that each label has about the same share of its positives among them."""

import math

import numpy as np
from scipy import sparse


def stratified_rows(positives: sparse.csr_array, count: int, seed: int) -> np.ndarray:
    """A mask of `count` rows. The rarest label is dealt out first, and keeps a training row."""
    rows = positives.shape[0]
    share, order = count / rows, np.random.default_rng(seed).permutation(rows)
    by_label = positives[order].tocsc()  # whose rows are in random order
    sizes, starts = np.diff(by_label.indptr), by_label.indptr.tolist()
    is_test, turn = np.zeros(rows, bool), np.zeros(rows, np.int64)  # at which a row was dealt
    owed = 0.0  # the test rows that rounding has cost so far
    for now, label in enumerate(np.argsort(sizes, kind="stable")[(sizes == 0).sum() :].tolist(), 1):
        members = by_label.indices[starts[label] : starts[label + 1]]
        if len(free := members[turn[members] == 0]):
            exact = share * len(members)
            wanted = min(math.ceil(exact) if owed > 0 else math.floor(exact), len(members) - 1)
            chosen = free[: max(0, wanted - np.count_nonzero(is_test[members]))]
            is_test[chosen], turn[free] = True, now
            owed += share * len(free) - len(chosen)
    # The rows with no label, and then those of the commonest labels, make the count exact.
    latest_first = np.argsort(-np.where(turn, turn, turn.max() + 1), kind="stable")
    lacking = count - np.count_nonzero(is_test)
    is_test[latest_first[is_test[latest_first] == (lacking < 0)][: abs(lacking)]] = lacking > 0
    return is_test[np.argsort(order)]
