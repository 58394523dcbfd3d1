"""Known labels that are no fair sample."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from fastmlr.labels import Known, LabelMatrix
from fastmlr.models import recording

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4000, 6))
LOGITS = X @ RANDOM.normal(size=(6, 12)) - np.linspace(1, 4, 12)
Y, DRAWS = RANDOM.random(LOGITS.shape) < expit(LOGITS), RANDOM.random(LOGITS.shape)
# Each mask, and how many times as likely it is to record a positive.
MASKS = {
    "fair": (DRAWS < 0.3, 1),
    "whole rows": (np.broadcast_to(DRAWS[:, :1] < 0.3, Y.shape), 1),
    "common labels": (np.linspace(0.9, 0.2, 12) > DRAWS, 1),
    "likely entries": ((LOGITS > -1.5) | (DRAWS < 0.1), 1),
    "all positives": (Y | (DRAWS < 0.125), 8),
    "half of the positives": (np.where(Y, 0.5, 0.125) > DRAWS, 4),
    "some rows in full": (Y | (DRAWS[:, :1] < 0.25), 4),
    "all negatives": (~Y | (DRAWS < 0.25), 1 / 4),
}


def masked(y, known):
    return LabelMatrix(sparse.csr_array(y & known, dtype=np.float32), Known.of(known))


@pytest.mark.parametrize("listed", [12, 5])
@pytest.mark.parametrize("name", MASKS)
def test_the_favour_is_found(name, listed):
    known, truth = MASKS[name]
    columns, labels = np.argsort(-LOGITS)[:, :listed], masked(Y, known)
    learned = np.take_along_axis(LOGITS, columns, 1) + np.log(truth)
    found = recording.favour(labels, labels, columns, learned)
    assert found == pytest.approx(truth, rel=0 if truth == 1 else 0.15)


@pytest.mark.parametrize("rows", [1500, 3000], ids=["cross-validated", "held out"])
@pytest.mark.parametrize("name", ["all positives", "all negatives", "likely entries"])
def test_scores_and_tags_are_as_if_all_were_known(name, rows, small):
    model = small().fit(X[:rows], Y[:rows], known=MASKS[name][0][:rows])
    tags, truth = model.predict(X[3000:]), Y[3000:]
    assert model.predict_proba(X[3000:]).mean() == pytest.approx(truth.mean(), rel=0.25)
    assert 0.85 < tags.sum() / truth.sum() < 1.5


@pytest.mark.parametrize("others", [0.3, 1])
def test_a_column_of_ones_and_blanks_is_not_given_to_every_row(others, small):
    known = others > DRAWS
    known[:, 9] = Y[:, 9]
    with pytest.warns(UserWarning, match="no negative is known of 'j', so"):
        model = small().fit(X, np.where(known, Y, np.nan), label_names=list("abcdefghijkl"))
    assert (model.predict(X)[:, 9] == Y[:, 9]).mean() > 0.8
    done = recording.completed(masked(Y, known), np.array([9]))
    assert (done.known.toarray() == known | (np.arange(12) == 9)).all()


@pytest.mark.parametrize("share", [0.3, 1])
def test_a_label_that_every_row_has_stays_so(share):
    assert not len(recording.only_positives(masked(Y | (np.arange(12) == 3), share > DRAWS)))
