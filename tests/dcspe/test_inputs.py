"""The estimator takes what users pass."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy import sparse
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastmlr
from fastmlr.dcspe._calibration import Shortlist
from fastmlr.labels import LabelMatrix

NAMES = list("abcdefg")


def untidy(dense, kind, writable):
    """Unsorted, and with each entry stored as two halves or, for integers, beside a zero."""
    rows, columns = (np.repeat(x, 2) for x in np.nonzero(dense))
    values = dense[rows, columns]
    values = values / 2 if values.dtype.kind == "f" else values * (np.arange(len(rows)) % 2)
    if kind is sparse.coo_array:
        matrix = kind((values[::-1].copy(), (rows[::-1].copy(), columns[::-1].copy())), dense.shape)
        parts = [matrix.data, *matrix.coords]
    else:
        major, minor = (columns, rows) if kind is sparse.csc_array else (rows, columns)
        order = np.lexsort((-minor, major))
        offsets = major[order].searchsorted(np.arange(dense.shape[major is columns] + 1))
        matrix = kind((values[order], minor[order], offsets), dense.shape)
        parts = [matrix.data, matrix.indices, matrix.indptr]
    for part in parts:
        part.flags.writeable = writable
    return matrix, parts


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_untidy_sparse_inputs_fit_the_same_and_are_not_changed(kind, writable, rows, small):
    random = np.random.default_rng(0)
    dense = rows[0] * (random.random((400, 12)) < 0.1), rows[1], 1 * (random.random((400, 7)) < 0.9)
    (x, y, known), parts = zip(*(untidy(array, kind, writable) for array in dense), strict=True)
    before = [part.tolist() for matrix in parts for part in matrix]
    model = small(epochs=1).fit(x, y, known=known)
    expected = small(epochs=1).fit(*dense[:2], known=dense[2])
    assert (model.transform(x) == expected.transform(dense[0])).all()
    assert model.evaluate(x, y, known=known) == expected.evaluate(*dense[:2], known=dense[2])
    fastmlr.dcspe.LabelGeometry(y)
    assert [part.tolist() for matrix in parts for part in matrix] == before


class TestListsOfLabels:
    @pytest.mark.parametrize(
        "convert",
        [list, pd.Series, lambda y: tuple(map(set, y)), lambda y: list(map(np.array, y)),
         lambda y: np.array(y, object)],
    )  # fmt: skip
    def test_they_give_the_model_of_their_matrix(self, convert, rows, small):
        x, y = rows[:2]
        lists = convert([[NAMES[label] for label in np.flatnonzero(row)[::-1]] for row in y])
        model, expected = small(epochs=1).fit(x, lists), small(epochs=1).fit(x, y)
        assert model.label_names_ == NAMES
        assert (model.predict_proba(x) == expected.predict_proba(x)).all()
        assert model.evaluate(x, lists) == expected.evaluate(x, y)

    @pytest.mark.parametrize(
        ("y", "given", "names"),
        [([["b", "a"], ["c", "a"]], None, list("abc")), ([[3, 1], [2]], None, list("0123")),
         ([{"b"}, {"a"}], None, ["a", "b"]), ([["a"], []], ["z", "a"], ["z", "a"])],
    )  # fmt: skip
    def test_the_names_are_kept(self, y, given, names, small, tmp_path):
        small(epochs=1).fit(np.eye(2), y, label_names=given).save(tmp_path)
        model = fastmlr.DCSPE.load(tmp_path)
        assert (model.label_names_, model.predict(np.eye(2)).shape) == (names, (2, len(names)))

    def test_a_column_of_names_is_one_class_per_row(self, small):
        assert small(epochs=1).fit(np.eye(2), [["a"], ["b"]]).predict(np.eye(2)).shape == (2,)

    def test_the_truth_is_read_in_the_models_terms(self, rows, small):
        model, x = small().fit(*rows[:2], label_names=NAMES), rows[0][:9]
        expected = model.score(x, np.eye(7)[[1] * 9])
        assert 0 < expected == model.score(x, [["b"]] * 9) == model.score(x, [{1}] * 9)

    @pytest.mark.parametrize(
        ("y", "cause"),
        [([["a", "b"], "c"], "row 1"), (pd.Series([["a"], np.nan]), r"\[\] for none"),
         ([[1, 0, 0], [0, 1]], "one matrix"), ([[0.5], []], "whole numbers"), ([[], []], "none")],
    )  # fmt: skip
    def test_what_is_unclear_is_refused(self, y, cause, small):
        with pytest.raises(ValueError, match=cause):
            small().fit(np.eye(2), y)


class TestSampleWeight:
    @pytest.mark.parametrize("share", [0, 1], ids=["head", "vote"])
    def test_scores_are_weighted_frequencies(self, share, small, tmp_path):
        x, y = np.tile(np.eye(2), (50, 1)), np.repeat(np.eye(2), 50, axis=0)
        model = small(vote_share=share, epochs=30).fit(x, y, torch.tensor([4] * 50 + [1] * 50))
        model.save(tmp_path)
        scores = fastmlr.DCSPE.load(tmp_path).predict_proba(np.eye(2))
        np.testing.assert_allclose(scores, [[0.8, 0.2]] * 2, atol=0.06)

    @pytest.mark.parametrize("arguments", [{"lam": 5}, {"preset": "paper", "lam": [100.0, 1000.0]}])
    def test_heavy_rows_win_over_contrary_ones(self, arguments, rows, small):
        x, y = np.tile(rows[0], (2, 1)), np.vstack([rows[1], 1 - rows[1]])
        model = small(**arguments).fit(x, y, sample_weight=np.repeat([100, 1], 400))
        assert model.score(*rows[2:]) > small(**arguments).fit(*rows[:2]).score(*rows[2:]) - 0.05

    def test_zero_drops_a_row_and_equal_weights_change_nothing(self, rows, small):
        x, y = rows[:2]
        expected = small(epochs=1).fit(x[:300], y[:300]).predict_proba(x)
        for given in (x, y, 3.0 * (np.arange(400) < 300)), (x[:300], y[:300], 0.5):
            assert (small(epochs=1).fit(*given).predict_proba(x) == expected).all()

    def test_the_threshold_counts_a_row_as_often_as_it_weighs(self):
        random = np.random.default_rng(0)
        scores, weights = random.random((90, 5), np.float32), random.integers(1, 5, 90)
        true = random.random((90, 5)) < scores

        def best(rows, weights):
            labels = LabelMatrix.complete(sparse.csr_array(true[rows]))
            entries = Shortlist.of(labels, weights, np.indices(labels.shape)[1])[0]
            return entries.best_threshold(scores[rows].ravel())

        assert best(np.arange(90), 1.0 * weights) == best(np.arange(90).repeat(weights), None)

    def test_score_agrees_with_scikit_learn(self, fitted, rows):
        x, y, weights = *rows[2:], np.random.default_rng(0).random(200)
        expected = f1_score(y, fitted.predict(x), average="micro", sample_weight=weights)
        assert fitted.score(x, y, weights) == pytest.approx(expected)

    @pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [0, 0], [1]])
    def test_wrong_ones_are_named(self, weights, small):
        with pytest.raises(ValueError, match="sample_weight must"):
            small().fit(np.eye(2), np.eye(2), weights)


class TestSearches:
    @staticmethod
    def score(model, *rows, routing=True, **metadata):
        split = KFold(2).split(rows[0])
        search = GridSearchCV(model, {}, cv=[next(split)], refit=False, error_score="raise")
        with sklearn.config_context(enable_metadata_routing=routing):
            return search.fit(*rows, **metadata).best_score_

    def test_a_pipeline_gets_weights_by_routing(self, rows, small):
        pytest.importorskip("sklearn", "1.8")  # before, no pipeline's `score` can be sent weights
        x, y, weights = *rows[:2], np.random.default_rng(0).random(400)
        with sklearn.config_context(enable_metadata_routing=True):
            scaler = StandardScaler().set_fit_request(sample_weight=False)
            model = (
                small().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            )
        assert self.score(make_pipeline(StandardScaler(), small()), x, y) > 0.6
        found = self.score(make_pipeline(scaler, model), x, y, sample_weight=weights)
        x = scaler.fit(x[200:]).transform(x)
        model.fit(x[200:], y[200:], weights[200:])
        assert found == model.score(x[:200], y[:200], weights[:200])

    def test_unknown_labels_are_masked_in_both_documented_ways(self, rows, small):
        x, known = rows[0], np.random.default_rng(0).random((400, 7)) < 0.5
        y, model = rows[1] * known, small(epochs=4)
        model.fit(x[200:], y[200:], known=known[200:])
        expected = model.score(x[:200], y[:200], known=known[:200])
        assert expected > model.score(x[:200], y[:200])
        assert self.score(model, x, y, known=known) == expected
        assert self.score(model, x, np.where(known, y, np.nan), routing=False) == expected


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_features_that_never_occur_change_nothing(convert, rows, small, tmp_path):
    wide = np.zeros((400, 300))
    wide[:, 5::25] = rows[0]
    small(epochs=1).fit(convert(wide), rows[1]).save(tmp_path)
    model, expected = fastmlr.DCSPE.load(tmp_path), small(epochs=1).fit(*rows[:2])
    assert (model.n_features_in_, len(model.network_.hidden[0].weight)) == (300, 12)
    wide[:, 0] = 7
    assert (model.predict_proba(convert(wide)) == expected.predict_proba(rows[0])).all()
