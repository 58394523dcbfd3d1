import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import metrics as sk

from fastmlr import metrics


def problem(seed=0, shape=(31, 13), ties=False):
    """Truth with an empty row, a full row and an empty label; scores; predictions."""
    random = np.random.default_rng(seed)
    truth = (random.random(shape) < 0.3).astype(int)
    truth[0], truth[1] = 0, 1
    truth[:, 2] = seed % 2 * truth[:, 2]
    scores = random.normal(size=shape) + truth
    scores = scores.round() if ties else scores
    return truth, scores, (scores > 0.7).astype(int)


def figures(truth, scores, predicted, known=None):
    ndcg = metrics.ndcg_at_k(truth, scores, 4, known=known)
    return metrics.summary(truth, scores, predicted, known=known) | {"ndcg": ndcg}


@pytest.fixture(params=[1 << 20, 70], ids=["one chunk", "many chunks"])
def chunked(request, monkeypatch):
    """Small chunks also take the path for wide rows, which counts where the other sorts."""
    monkeypatch.setattr("fastmlr.metrics._arrays._CHUNK", request.param)
    monkeypatch.setattr("fastmlr.metrics._ranking._SORT", 0 if request.param > 70 else 10**9)


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_agree_with_scikit_learn(seed, ties):
    truth, scores, predicted = problem(seed, ties=ties)
    for average in ("micro", "macro", None):
        np.testing.assert_allclose(
            metrics.precision_recall_f1(truth, predicted, average=average),
            sk.precision_recall_fscore_support(truth, predicted, average=average, zero_division=0)[
                :3
            ],
        )
    loss = sk.label_ranking_loss(truth, scores)
    assert metrics.ranking_loss(truth, scores) == pytest.approx(loss)
    used = truth.any(axis=0)
    expected = np.full(13, np.nan)
    expected[used] = sk.average_precision_score(truth[:, used], scores[:, used], average=None)
    np.testing.assert_allclose(metrics.average_precision(truth, scores), expected)
    assert metrics.mean_average_precision(truth, scores) == pytest.approx(np.nanmean(expected))
    untied = scores - 1e-9 * np.arange(13)
    for k in (1, 5, 13, 20):
        assert metrics.ndcg_at_k(truth, scores, k) == pytest.approx(
            sk.ndcg_score(truth, untied, k=k)
        )
        best = np.take_along_axis(truth, np.argsort(-untied)[:, :k], axis=1)
        assert metrics.precision_at_k(truth, scores, k) == pytest.approx(best.sum() / 31 / k)


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_unknown_entries_are_left_out(form):
    truth, scores, predicted = problem(1, ties=True)
    scores[scores < -1], scores[scores > 2] = -np.inf, np.inf
    known = np.random.default_rng(5).random(truth.shape) < 0.6
    known[3], known[:, 4], known[5, 2:] = False, False, False
    rows = [(t[k], s[k].clip(-9, 9)) for t, s, k in zip(truth, scores, known, strict=True)]
    rows = [(t[np.argsort(-s, kind="stable")], -np.sort(-s)) for t, s in rows if len(t)]
    columns = [
        (t[k], s[k].clip(-9, 9), p[k])
        for t, s, p, k in zip(truth.T, scores.T, predicted.T, known.T, strict=True)
        if k.any()
    ]
    expected = {
        "micro_f1": sk.f1_score(truth[known], predicted[known]),
        "macro_f1": np.mean([sk.f1_score(t, p, zero_division=0) for t, _, p in columns]),
        **{f"precision_at_{k}": np.mean([t[:k].sum() / k for t, _ in rows]) for k in (1, 3, 5)},
        "one_error": np.mean([1 - t[0] for t, _ in rows]),
        "ranking_loss": np.mean(
            [(s[t == 1, None] <= s[t == 0]).mean() if t.std() else 0 for t, s in rows]
        ),
        "map": np.mean([sk.average_precision_score(t, s) for t, s, _ in columns if t.any()]),
        "ndcg": np.mean([sk.ndcg_score([[*t, 0]], [-np.arange(len(t) + 1)], k=4) for t, _ in rows]),
    }
    hidden = (form(np.where(known, x, np.nan)) for x in (truth, scores, predicted))
    assert figures(*hidden, form(known)) == pytest.approx(expected)


def test_known_answers():
    assert metrics.mean_average_precision([[0], [1], [1]], [[97.0], [98.0], [99.0]]) == 1
    truth, predicted = [[1, 0, 0], [0, 1, 0]], [[0, 0, 0], [1, 1, 0]]
    assert metrics.macro_f1(truth, predicted) == pytest.approx(1 / 3)
    assert metrics.micro_f1(truth, predicted) == 0.5
    assert metrics.one_error(truth, predicted) == 0.5
    assert metrics.precision_at_k([[0, 1]], [[1, 1 + 1e-12]], 1) == 1
    assert metrics.precision_at_k([[0, 1]], np.array([[0, 255]], np.uint8), 1) == 1


def test_no_positive_at_all_gives_plain_numbers():
    zeros = np.zeros((3, 4))
    result = figures(zeros, zeros, zeros)
    assert json.loads(json.dumps(result)) == dict.fromkeys(result, 0) | {"one_error": 1}
    assert {type(value) for value in result.values()} == {float}


def with_stored_zeros(array):
    matrix = sparse.csr_array(np.ones(array.shape))
    matrix.data[:] = array.ravel()
    return matrix


FORMS = {
    "list": np.ndarray.tolist,
    "columns first": np.asfortranarray,
    "float16": lambda x: x.astype(np.float16),
    "csr": sparse.csr_array,
    "csc matrix": sparse.csc_matrix,
    "lil": sparse.lil_array,
    "stored zeros": with_stored_zeros,
    "pandas": pd.DataFrame,
    "nullable pandas": lambda x: pd.DataFrame(x).convert_dtypes(),
    "torch": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "sparse torch": lambda x: torch.tensor(x).to_sparse(),
}


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_array_gives_the_same(form):
    arrays = problem(ties=True)
    known = np.random.default_rng(1).random(arrays[0].shape) < 0.8
    for inputs in (arrays, (*arrays, known)):
        copies = [x.copy() for x in inputs]
        assert figures(*map(FORMS[form], inputs)) == pytest.approx(figures(*inputs))
        np.testing.assert_equal(list(inputs), copies)


def test_large_inputs_are_never_copied_whole(monkeypatch):
    monkeypatch.setattr("fastmlr.metrics._arrays._CHUNK", 1 << 16)
    shape = 2000, 4000
    truth = sparse.eye_array(*shape, format="csr")
    scores = np.random.default_rng(0).random(shape, np.float32)
    np.fill_diagonal(scores, 2)
    predicted = scores > 1
    tracemalloc.start()
    result = metrics.summary(truth, scores, predicted, known=np.broadcast_to(True, shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result["map"], result["precision_at_1"], result["micro_f1"]) == (1, 1, 1)
    assert peak < predicted.nbytes / 2


def test_f1_of_sparse_inputs_costs_only_their_entries():
    truth = sparse.eye_array(10**6, format="csr")
    assert metrics.macro_f1(truth, truth, known=np.broadcast_to(True, truth.shape)) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("truth", [1, 0]),
        ("truth", np.zeros((0, 2))),
        ("truth", [[1, -1]]),
        ("truth", [[1, np.nan]]),
        ("truth", sparse.csr_array(([1, 1], [0, 0], [0, 2]), (1, 2))),
        ("truth", [["a", "b"]]),
        ("scores", [[1, 2, 3]]),
        ("scores", [[1, np.nan]]),
        ("predicted", [[0.2, 0.9]]),
        ("predicted", sparse.csr_array([[2, 0]])),
        ("known", [[True]]),
        ("known", [[1, 2]]),
        ("known", [[False, False]]),
    ],
)
def test_wrong_argument_is_named(name, value):
    arguments = {"truth": [[1, 0]], "scores": [[0.5, 0.1]], "predicted": [[1, 0]], name: value}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        metrics.summary(**arguments)


def test_wrong_option_is_named():
    with pytest.raises(ValueError, match=r"^k must"):
        metrics.precision_at_k([[1]], [[1]], 0)
    with pytest.raises(ValueError, match=r"^average must"):
        metrics.precision_recall_f1([[1]], [[1]], average="samples")


class TestPropensityScores:
    def test_a_case_worked_by_hand(self):
        weights = metrics.propensity_weights(np.arange(100)[:, None] < [50, 10, 2, 0])
        assert weights == pytest.approx([1.682808, 2.557432, 3.996093, 5.774661], abs=1e-6)
        case = [[1, 0, 1, 0], [0, 1, 0, 0]], [[4, 3, 2, 1]] * 2
        found = [
            f(*case, k, weights) for f in (metrics.psp_at_k, metrics.psndcg_at_k) for k in (1, 2)
        ]
        assert found == pytest.approx([0.256779, 0.514821, 0.256779, 0.467493], abs=1e-6)

    @pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array, torch.tensor, pd.DataFrame])
    @pytest.mark.parametrize("k", [1, 4, 50])
    def test_they_follow_their_definitions(self, k, convert, monkeypatch):
        monkeypatch.setattr(metrics._arrays, "_CHUNK", 70)
        truth, scores, _ = problem(ties=True)
        known = np.random.default_rng(1).random(truth.shape) < 0.8
        weights = metrics.propensity_weights(convert(problem(2)[0]), a=0.6, b=2.6)
        plain, discounted = np.zeros((2, 2))  # each holds what was gained, and the most possible
        for true, score, mask in zip(truth, scores, known, strict=True):
            gains = (true * weights)[mask]
            if gains.any():
                both = np.stack([gains[np.argsort(-score[mask], kind="stable")], -np.sort(-gains)])
                discounts = 1 / np.log2(np.arange(min(k, len(gains))) + 2)
                plain += both[:, :k].sum(axis=1)
                discounted += both[:, :k] @ discounts / discounts[: true[mask].sum()].sum()
        arguments = convert(truth), convert(scores), k, torch.tensor(weights)
        for metric, (gained, most) in (metrics.psp_at_k, plain), (metrics.psndcg_at_k, discounted):
            assert metric(*arguments, known=known) == pytest.approx(gained / most)

    def test_no_true_label_gives_0(self):
        assert metrics.psndcg_at_k([[0, 0]], [[1, 2]], 1, [1, 1]) == 0

    @pytest.mark.parametrize("weights", [[1], [1, -1], [1, np.nan], [[1, 1]]])
    def test_wrong_weights_are_named(self, weights):
        with pytest.raises(ValueError, match="weights must"):
            metrics.psp_at_k([[0, 1]], [[1, 2]], 1, weights)

    def test_too_few_training_rows_are_refused(self):
        with pytest.raises(ValueError, match="at least 3 rows"):
            metrics.propensity_weights([[1, 0], [0, 1]])
