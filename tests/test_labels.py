"""The sparse mask that the readers, DCSPE and the metrics share, against the dense one."""

import numpy as np
import pytest
from scipy import sparse

from fastmlr import labels, metrics
from fastmlr.labels import Known


@pytest.mark.parametrize("share", [0, 0.1, 0.9, 1])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("inverted", [False, True])
def test_it_lists_the_shorter_side_and_acts_as_the_mask(share, convert, inverted, monkeypatch):
    monkeypatch.setattr(labels, "_CHUNK", 40)
    random = np.random.default_rng(0)
    mask, weights = random.random((23, 9)) < share, random.random(23)
    known = Known.of(convert(mask != inverted), marks_unknown=inverted)
    assert known.listed.nnz == min(mask.sum(), (~mask).sum())
    assert (known.count(), known.all()) == (mask.sum(), mask.all())
    assert (known.by_row() == mask.sum(axis=1)).all()
    np.testing.assert_allclose(known.by_label(weights), weights @ mask, atol=1e-12)
    assert (np.asarray(known[[5, 2]][:, [8, 0]].T) == mask[[5, 2]][:, [8, 0]].T).all()
    for values in (random.integers(3, size=mask.shape), random.random(mask.shape) < 0.5):
        assert (known.keep(sparse.csr_array(values)).toarray() == values * mask).all()


def test_a_broadcast_mask_costs_nothing():
    for value in (False, True):
        assert Known.of(np.broadcast_to(value, (10**5, 10**7))).count() == value * 10**12


@pytest.mark.parametrize("share", [0.2, 0.8])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_the_metrics_take_it(share, convert):
    truth, scores, known = np.random.default_rng(0).random((3, 30, 8))
    arrays = convert(truth < 0.3), scores, convert(scores > 0.6)
    expected = metrics.summary(*arrays, known=known < share)
    assert metrics.summary(*arrays, known=Known.of(known < share)) == expected


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_more_entries_can_be_hidden(share):
    mask, hidden = np.random.default_rng(0).random((2, 23, 9)) < [[[share]], [[0.5]]]
    known = Known.of(mask).without(sparse.csr_array(hidden))
    assert (known.at(*np.indices(mask.shape).reshape(2, -1)) == (mask & ~hidden).ravel()).all()


@pytest.mark.parametrize("k", [2, 9])
@pytest.mark.parametrize("mask", [lambda known: None, np.asarray, sparse.csr_array])
def test_sparse_scores_rank_as_dense_ones_do(mask, k):
    """With k = 2 the stored scores settle it, and with 9 the zeros take part."""
    truth, scores, known = np.random.default_rng(0).random((3, 30, 20))
    truth, scores, known = truth < 0.3, (6 * scores - 2).round(), mask(known < 0.9)
    expected = metrics.ndcg_at_k(truth, scores, k, known=known)
    assert metrics.ndcg_at_k(truth, sparse.csr_array(scores), k, known=known) == expected
