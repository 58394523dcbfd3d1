"""The linear SVMs, against a general solver on the same objective."""

import numpy as np
import pytest
import torch
from scipy import optimize, sparse

from fastmlr.dcspe import _linear
from fastmlr.dcspe._scaling import ROW_LENGTH
from fastmlr.labels import Known, LabelMatrix
from fastmlr.ops._runtime import cpu

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(60, 11)) * (RANDOM.random((60, 11)) < 0.4)).astype(np.float32) / 2
Y = X @ RANDOM.normal(size=(11, 19)) + RANDOM.normal(size=(60, 19)) / 4 > 0.4
Y[:, 0], Y[:, 1], X[7] = False, True, 0
WEIGHTS, DRAWS = RANDOM.uniform(0.2, 2, 60), RANDOM.random(Y.shape)


def best_margins(costs):
    """`costs` is [rows, labels], and 0 for an entry that takes no part."""
    x, signs = np.column_stack([X, np.full(60, 0.5)]), 2.0 * Y - 1

    def objective(flat):
        w = flat.reshape(12, 19)
        gaps = np.maximum(1 - signs * (x @ w - 1), 0)
        return flat @ flat / 2 + (costs * gaps**2).sum(), (
            w - 2 * x.T @ (costs * gaps * signs)
        ).ravel()

    return (
        x
        @ optimize.minimize(
            objective, np.zeros(228), jac=True, method="L-BFGS-B", tol=1e-12
        ).x.reshape(12, 19)
        - 1
    )


def fit(x, known, groups):
    mask = Known.of(known)
    labels = LabelMatrix(mask.keep(sparse.csr_array(Y.astype(np.float32))), mask)
    return _linear.fit_linear(ROW_LENGTH * x, labels, WEIGHTS, groups, seed=0)


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("convert", "share"), [(np.array, 1), (sparse.csr_array, 0.8), (sparse.csr_array, 0.3)]
)
def test_each_stage_reaches_its_optimum(convert, share, instruction_set, monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", instruction_set)
    monkeypatch.setattr(_linear, "_THOROUGH", _linear._Effort((50, 50), 6, 0.5, 1e-5, 0))
    monkeypatch.setattr(_linear, "_LABELS_A_CALL", 18)
    known, rows = share > DRAWS, np.arange(60)
    models = fit(convert(X), known, [rows[15:], rows[:15]])
    for model, first in zip(models, (15, 0), strict=True):
        expected = best_margins(known * (WEIGHTS * (rows >= first))[:, None])
        x = ROW_LENGTH * convert(X)
        np.testing.assert_allclose(model.suited_to(x).margins(x), expected, atol=1e-3)


def test_a_label_keeps_its_largest_weights(monkeypatch):
    every = fit(X, DRAWS < 1, [np.arange(60)])[0].weights.toarray()
    monkeypatch.setattr(_linear, "_ALL_WEIGHTS", 0)
    monkeypatch.setattr(_linear, "_FEWEST_EACH", 3)
    kept = fit(X, DRAWS < 1, [np.arange(60)])[0].weights.toarray()
    assert (kept == every * (abs(every) >= np.sort(abs(every), axis=0)[-3])).all()


@pytest.mark.parametrize(
    ("place", "wrong"),
    [(0, [0, 2, 1]), (1, [3]), (5, [0, 2]), (6, [2]), (8, [-1]), (10, [3])],
)
def test_the_binding_refuses_what_lies_outside(place, wrong):
    def lists(*offsets):
        return torch.tensor(offsets), torch.zeros(1, dtype=torch.int32)

    arguments = [
        *lists(0, 1, 1), torch.ones(1), 3, torch.ones(2), *lists(0, 1), *lists(0, 1), False,
        torch.tensor([2]), 0.5, 0.1, torch.tensor([1]), 1, 0.0, 3,
    ]  # fmt: skip
    assert cpu.module.linear_svm(*arguments)[0].tolist() == [[1]]
    arguments[place] = arguments[place].new_tensor(wrong)
    with pytest.raises(ValueError, match=r"must rise|outside"):
        cpu.module.linear_svm(*arguments)
