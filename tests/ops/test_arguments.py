"""A wrong argument raises an error that names it, with what was expected and what came."""

import numpy as np
import pytest
import torch
from support import IN_STEP, each

from fastmlr import LabelGraph, dcca_penalty, propagate, smacof_stress, topk_prior
from fastmlr.testing._ops import OPS

X, SQUARE = torch.ones(4, 3), torch.ones(4, 4)
GRAPH = LabelGraph(torch.zeros(4, 2, dtype=int), torch.ones(4, 2))
CALLS = {op: OPS[op].valid_arguments for op in OPS}
TENSORS = [
    (op, name)
    for op in IN_STEP
    for name, x in CALLS[op].items()
    if torch.is_tensor(x) and x.is_floating_point() and x.ndim == 2
]


def call(op, **changes):
    return OPS[op].function(**CALLS[op] | changes)


@pytest.mark.parametrize("op", OPS)
def test_the_arguments_that_are_spoiled_below_are_right(op):
    assert call(op) is not None


@pytest.mark.parametrize(("op", "name"), TENSORS)
@pytest.mark.parametrize(
    ("spoil", "error", "came"),
    [
        (lambda x: x.numpy(), TypeError, "ndarray"),
        (lambda x: x.long(), TypeError, "int64"),
        (lambda x: x.cfloat(), TypeError, "complex64"),
        (lambda x: x.to_sparse(), TypeError, "sparse"),
        (lambda x: x[:0], ValueError, r"\[0, "),
        (lambda x: x[0], ValueError, r"\[\d\]"),
        (lambda x: x[None, None], ValueError, r"\[1, 1, "),
    ],
)
def test_a_wrong_tensor(op, name, spoil, error, came):
    with pytest.raises(error, match=f"^{name} must .*, got .*{came}"):
        call(op, **{name: spoil(CALLS[op][name])})


@pytest.mark.parametrize(
    ("op", "name", "value", "error"),
    [(op, *bad) for op, bad in each("bad_arguments")]
    + [(op, "backend", "fastest", ValueError) for op in OPS],
)
def test_a_wrong_value(op, name, value, error):
    with pytest.raises(error, match=f"^{name} must .*, got "):
        call(op, **{name: value})


def test_a_precomputed_similarity_must_be_square():
    with pytest.raises(ValueError, match=r"embeddings must have shape \[4, 4\]"):
        topk_prior(X, 2, metric="precomputed")


def test_numpy_numbers_are_numbers():
    assert topk_prior(X, np.int64(2), s=np.float32(0.5)).values.tolist() == [[0.5, 0.5]] * 4


def test_a_named_back_end_runs_or_raises():
    with pytest.raises(TypeError, match="backend='cpu' needs z in float32"):
        smacof_stress(X.double(), SQUARE, backend="cpu")
    with pytest.raises(ValueError, match="backend='cpu' needs p on the CPU, got meta"):
        dcca_penalty(X.to("meta"), X.to("meta"), backend="cpu")
    assert smacof_stress(X.double(), SQUARE).dtype == torch.float64


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", "avx9")
    with pytest.raises(ValueError, match=r"FASTMLR_CPU_ISA must .*baseline.*, got 'avx9'"):
        dcca_penalty(X, X)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_index_overwritten_in_place_is_caught(index):
    graph = LabelGraph(GRAPH.indices, GRAPH.values)
    graph.indices[3, 1] = index
    with pytest.raises(ValueError, match=r"graph\.indices must lie in"):
        propagate(graph, X)
