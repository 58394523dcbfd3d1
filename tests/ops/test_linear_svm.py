"""The linear SVMs: known answers, and what the cases of `fastmlr check` leave out."""

import numpy as np
import pytest
import torch
from scipy import sparse
from support import assert_near, small_problem

from fastmlr.labels import Known
from fastmlr.ops._runtime import cpu
from fastmlr.ops.linear_svm import cpu as launcher
from fastmlr.ops.linear_svm import linear_svm
from fastmlr.ops.linear_svm.solution import Effort

OP = "linear_svm"


def test_one_row_with_a_positive_and_a_negative(backend):
    """w = b minimises w² + (2 − 2w)², at 0.8. The negative is satisfied from the start."""
    positives = sparse.csr_array([[1.0, 0]])
    biases, [weights] = linear_svm(torch.ones(1, 1), positives, torch.ones(1), backend=backend)
    assert_near(biases, [[-0.2, -1]])
    assert_near(torch.tensor(weights.toarray()), [[0.8, 0]])


def test_a_label_keeps_its_largest_weights(backend):
    def weights(*limits):
        effort = Effort((4, 2), 6, 0.03, *limits)
        return linear_svm(x, y, torch.ones(60), effort=effort, backend=backend)[1][0].toarray()

    x, y = torch.randn(60, 11) / 3, sparse.csr_array(np.random.rand(60, 19) < 0.3)
    every = weights(0)
    assert (weights(0, 3) == every * (abs(every) >= np.sort(abs(every), axis=0)[-3])).all()
    assert (weights(0.2) == every * (abs(every) > 0.2)).all()


def test_neither_a_stored_zero_nor_an_unknown_entry_is_a_positive(backend):
    def weights(x, y):
        return linear_svm(x, y, torch.ones(9), known=Known.of(known), backend=backend)[1][0]

    x, (y, known) = torch.randn(9, 9).numpy(), np.random.rand(2, 9, 9) < 0.6
    stored = sparse.csr_array(np.ones((9, 9)))
    stored.data[:] = y.ravel()
    clean = weights(sparse.csr_array(x), sparse.csr_array(y & known))
    assert (weights(sparse.csc_array(x), stored) != clean).nnz == 0


def test_labels_that_take_several_calls(monkeypatch):
    monkeypatch.setattr(launcher, "_LABELS_A_CALL", 2)
    problem = small_problem(OP)
    assert problem.errors(problem.ours("cpu"))["value"] < 1e-4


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
