"""Choosing test rows so that each label has about the same share of its positives among them."""

import math

import numpy as np
from scipy import sparse

_COMMON = 20  # positives, of which one more or fewer in the test rows matters little


def stratified_rows(positives: sparse.csr_array, count: int, seed: int) -> np.ndarray:
    """A mask of `count` rows. The rarest label is dealt out first, and keeps a training row."""
    rows = positives.shape[0]
    share, order = count / rows, np.random.default_rng(seed).permutation(rows)
    by_label = positives[order].tocsc()  # whose rows are in random order
    sizes, starts = np.diff(by_label.indptr), by_label.indptr.tolist()
    is_test = np.zeros(rows, bool)
    rarest = np.zeros(rows, np.int64)  # the size of the label that dealt each row, up to a cap
    owed = 0.0  # the test rows that rounding has cost so far
    for label in np.argsort(sizes, kind="stable")[(sizes == 0).sum() :].tolist():
        members = by_label.indices[starts[label] : starts[label + 1]]
        if len(free := members[rarest[members] == 0]):
            exact = share * len(members)
            wanted = min(math.ceil(exact) if owed > 0 else math.floor(exact), len(members) - 1)
            chosen = free[: max(0, wanted - np.count_nonzero(is_test[members]))]
            is_test[chosen], rarest[free] = True, min(len(members), _COMMON)
            owed += share * len(free) - len(chosen)
    # The rows with no label, and then random ones with only common labels, make the count exact.
    spare = np.argsort(-np.where(rarest, rarest, _COMMON + 1), kind="stable")
    lacking = count - np.count_nonzero(is_test)
    is_test[spare[is_test[spare] == (lacking < 0)][: abs(lacking)]] = lacking > 0
    return is_test[np.argsort(order)]
