"""A wrong argument raises an error that names it, with what was expected and what came."""

import numpy as np
import pytest
import torch

from fastmlr import LabelGraph, dcca_penalty, nearest, propagate, sasc, smacof_stress, topk_prior

X, SQUARE = torch.ones(4, 3), torch.ones(4, 4)
GRAPH = LabelGraph(torch.zeros(4, 2, dtype=int), torch.ones(4, 2))
CALLS = {
    topk_prior: {"embeddings": X, "k": 2},
    propagate: {"graph": GRAPH, "h": X, "residual": X},
    sasc: {"graph": GRAPH, "probabilities": X.T},
    smacof_stress: {"z": X, "dissimilarity": SQUARE, "weights": SQUARE},
    dcca_penalty: {"p": X, "e": X},
    nearest: {"queries": X, "codebook": X, "k": 2},
}
TENSORS = [(op, name) for op in CALLS for name, x in CALLS[op].items() if torch.is_tensor(x)]


@pytest.mark.parametrize(("function", "name"), TENSORS)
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
def test_a_wrong_tensor(function, name, spoil, error, came):
    with pytest.raises(error, match=f"^{name} must .*, got .*{came}"):
        function(**CALLS[function] | {name: spoil(CALLS[function][name])})


@pytest.mark.parametrize(
    ("function", "name", "value", "error"),
    [
        *((function, "k", k, ValueError) for function in (topk_prior, nearest) for k in (0, 5)),
        *((function, "k", k, TypeError) for function in (topk_prior, nearest) for k in (2.0, True)),
        *((topk_prior, "s", s, ValueError) for s in (-0.1, 1, np.nan)),
        *((topk_prior, "tau", tau, ValueError) for tau in (0, -1, np.nan, np.inf)),
        (topk_prior, "tau", torch.tensor(0.2), TypeError),
        (topk_prior, "metric", "euclidean", ValueError),
        (topk_prior, "backend", "cuda", ValueError),
        (nearest, "metric", "precomputed", ValueError),
        (nearest, "codebook", SQUARE, ValueError),
        (nearest, "codebook", X.to("meta"), ValueError),
        (propagate, "graph", SQUARE, TypeError),
        (propagate, "h", X.T, ValueError),
        (propagate, "h", X.to("meta"), ValueError),
        (propagate, "residual", X[None], ValueError),
        (propagate, "negative_slope", "0.2", TypeError),
        (sasc, "probabilities", X, ValueError),
        (smacof_stress, "dissimilarity", X, ValueError),
        (smacof_stress, "dissimilarity", SQUARE[None], ValueError),
        (smacof_stress, "weights", SQUARE.to("meta"), ValueError),
        (smacof_stress, "backend", "triton", ValueError),
        (dcca_penalty, "e", SQUARE, ValueError),
        (dcca_penalty, "alpha", -1, ValueError),
        *((function, "backend", "fastest", ValueError) for function in CALLS),
    ],
)
def test_a_wrong_value(function, name, value, error):
    with pytest.raises(error, match=f"^{name} must .*, got "):
        function(**CALLS[function] | {name: value})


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
