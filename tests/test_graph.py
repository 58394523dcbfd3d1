import copy

import numpy as np
import pytest
import scipy.sparse
import torch
from support import assert_near

from fastmlr import LabelGraph, propagate, topk_prior

MATRIX = np.array([[0, 2, 3], [0, 0, 0], [4, 0, 0]], dtype=np.float32)


def test_indices_are_copied_and_repeats_add_up():
    indices = torch.tensor([[1, 1], [0, 1]])
    graph = LabelGraph(indices, torch.tensor([[1.0, 2], [3, 4]]))
    indices.zero_()
    assert graph.to_dense().tolist() == [[0, 3], [3, 4]]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda x: x.astype(int),
        torch.tensor,
        lambda x: torch.tensor(x).to_sparse(),
        lambda x: torch.tensor(x).to_sparse_csr(),
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
    ],
)
def test_from_matrix_pads_short_rows(convert):
    graph = LabelGraph.from_matrix(convert(MATRIX))
    assert graph.indices.tolist() == [[1, 2], [1, 1], [0, 2]]
    assert graph.values.tolist() == [[2, 3], [0, 0], [4, 0]]


def test_from_matrix_passes_gradients_to_the_entries():
    adjacency = torch.tensor(MATRIX, requires_grad=True)
    propagate(LabelGraph.from_matrix(adjacency), torch.tensor([[1.0], [2], [3]])).sum().backward()
    assert adjacency.grad.tolist() == [[0, 2, 3], [0, 0, 0], [1, 0, 0]]


def test_softmax_leaves_zero_slots_and_empty_rows_at_zero():
    values = LabelGraph.from_matrix(MATRIX).softmax(1).values
    assert_near(values, [[1 / (1 + np.e), np.e / (1 + np.e)], [0, 0], [1, 0]])
    assert not LabelGraph.from_matrix(np.zeros((2, 2))).softmax(1).values.any()


def test_to_converts_the_values_alone():
    graph = LabelGraph.from_matrix(MATRIX).to(torch.float16)
    assert (graph.indices.dtype, graph.values.dtype) == (torch.int64, torch.float16)
    assert graph.to("meta").indices.is_meta
    with pytest.raises(TypeError, match="values must be float32"):
        graph.to(torch.int32)


def test_a_copy_does_not_take_a_stale_transpose():
    graph, h = LabelGraph.from_matrix(MATRIX), torch.ones(3, 1, requires_grad=True)
    propagate(graph, h)
    twin = copy.deepcopy(graph)
    assert twin._structure._cache is None
    propagate(twin, h).sum().backward()
    assert h.grad.flatten().tolist() == [4, 2, 3]


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        ([[0], [2]], [[1.0], [1]], ValueError, r"indices must lie in \[0, 2\), got 2"),
        ([[0], [-1]], [[1.0], [1]], ValueError, "got -1"),
        ([[0.0]], [[1.0]], TypeError, "indices must be an integer"),
        ([0], [1.0], ValueError, "indices must have a non-empty shape"),
        ([[0]], [[1.0, 1]], ValueError, r"values must have shape \[1, 1\]"),
        ([[0]], [[1]], TypeError, "values must be float32"),
    ],
)
def test_wrong_parts_are_refused(indices, values, error, message):
    with pytest.raises(error, match=message):
        LabelGraph(torch.tensor(indices), torch.tensor(values))


def test_from_matrix_needs_a_square():
    with pytest.raises(ValueError, match=r"adjacency must .*, got \[2, 3\]"):
        LabelGraph.from_matrix(MATRIX[:2])


def test_a_graph_is_made_used_and_returned_under_inductor():
    def associate(z):
        graph = topk_prior(z, 3).softmax(0.3)
        return graph, propagate(graph, z, negative_slope=0.2, residual=z)

    z = torch.randn(9, 4, requires_grad=True)
    (graph, out), (true_graph, truth) = torch.compile(associate, fullgraph=True)(z), associate(z)
    assert_near(graph.to_dense(), true_graph.to_dense())
    assert_near(*(torch.autograd.grad(x.square().sum(), z)[0] for x in (out, truth)))
