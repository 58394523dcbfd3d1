import copy
import io
import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from measuring import extra_megabytes
from support import assert_near

from fastmlr import LabelGraph, propagate, sasc, topk_prior

MATRIX = np.array([[0, 2, 3], [0, 0, 0], [4, 0, 0]], dtype=np.float32)


def slotted():
    graph = LabelGraph.from_matrix(MATRIX)
    return LabelGraph(graph.indices, graph.values)


EVERY_FORM = pytest.mark.parametrize(
    "make",
    [
        slotted,
        lambda: LabelGraph.from_matrix(MATRIX),
        lambda: slotted().frozen(),
        lambda: LabelGraph.from_matrix(MATRIX).frozen(),
    ],
    ids=["slots", "edges", "frozen slots", "frozen edges"],
)


def applied(graph):
    """The matrix as `propagate` sees it, in both passes."""
    h = torch.eye(3, requires_grad=True)
    out = propagate(graph, h)
    assert torch.equal(torch.autograd.grad(out, h, torch.eye(3))[0].T, out)
    return out.tolist()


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


def test_values_first_read_without_gradients_still_pass_them_on():
    adjacency = torch.tensor(MATRIX, requires_grad=True)
    graph = LabelGraph.from_matrix(adjacency)
    with torch.inference_mode():
        assert graph.values.shape == (3, 2)
    propagate(graph, torch.ones(3, 1)).sum().backward()
    assert torch.equal(adjacency.grad, (adjacency != 0).float())


def test_a_graph_from_a_matrix_follows_changes_to_its_arrays():
    graph = LabelGraph.from_matrix(MATRIX)
    assert applied(graph) == MATRIX.tolist()
    graph.values.mul_(2)[1, 0] = 5
    graph.indices[2, 0] = 1
    assert applied(graph) == graph.to_dense().tolist() == [[0, 4, 6], [0, 5, 0], [0, 8, 0]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hub_costs_only_its_edges():
    n = 20_000  # one [n, n] array of floats would take 1,600 MB
    matrix = scipy.sparse.eye_array(n, format="lil", dtype=np.float32)
    matrix[0] = 1
    h = torch.ones(n, 16, requires_grad=True)

    def work():
        graph = LabelGraph.from_matrix(matrix)
        assert repr(graph).startswith(f"LabelGraph(n={n}, k={n},")
        for form in graph, graph.frozen(), copy.deepcopy(graph), graph.to(torch.float64):
            assert propagate(form, h)[0, 0] == n
            assert_near(sasc(form.softmax(1), h.T), torch.ones(16, n))
        propagate(graph, h.double()).sum().backward()

    assert extra_megabytes(work) < 100


@EVERY_FORM
def test_a_frozen_graph_is_a_constant_copy(make):
    graph = make()
    frozen = graph.frozen()
    assert frozen.frozen() is frozen
    for either in frozen, graph:
        either.values.mul_(2)
        either.indices.zero_()
    frozen.with_values(frozen.values).indices.zero_()
    assert applied(frozen) == frozen.to_dense().tolist() == MATRIX.tolist()
    assert frozen.indices.tolist() == [[1, 2], [1, 1], [0, 2]]
    assert frozen.values.tolist() == [[2, 3], [0, 0], [4, 0]]
    assert applied(frozen.with_values(torch.ones(3, 2))) == [[0, 1, 1], [0, 2, 0], [1, 0, 1]]
    assert "frozen" in repr(frozen.softmax(1).to(torch.float16))


def test_no_gradient_reaches_a_frozen_graph():
    graph = topk_prior(torch.randn(9, 4, requires_grad=True), 3).frozen()
    assert not graph.values.requires_grad
    assert not propagate(graph, torch.ones(9, 2)).requires_grad


def test_a_frozen_graph_keeps_float64_values():
    graph = LabelGraph(torch.randint(9, (9, 5)), torch.rand(9, 5, dtype=torch.float64))
    h = torch.randn(2, 9, 3, dtype=torch.float64)
    assert_near(propagate(graph.frozen(), h), graph.to_dense() @ h, 1e-14)


def test_freezing_checks_indices_that_were_overwritten():
    graph = slotted()
    graph.indices[0, 0] = 3
    with pytest.raises(ValueError, match="indices must lie in"):
        graph.frozen()


def reloaded(graph):
    torch.save(graph, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@EVERY_FORM
def test_a_graph_loads_with_weights_only(make):
    graph = make()
    assert applied(graph) == applied(reloaded(graph)) == MATRIX.tolist()
    assert repr(reloaded(graph)) == repr(graph)


@pytest.mark.parametrize(
    ("listing", "message"),
    [([0, 2, 2, 3, 1, 2, 3], "must lie in"), ([0, 3, 2, 3, 1, 2, 0], "offsets"), ([0], "offsets")],
)
def test_a_damaged_file_is_refused(listing, message, monkeypatch):
    monkeypatch.setattr(LabelGraph, "_parts", lambda _: (torch.tensor(listing), torch.ones(3)))
    with pytest.raises(ValueError, match=message):
        reloaded(slotted())


@EVERY_FORM
def test_softmax_leaves_zero_slots_and_empty_rows_at_zero(make):
    values = make().softmax(1).values
    assert_near(values, [[1 / (1 + np.e), np.e / (1 + np.e)], [0, 0], [1, 0]])
    assert not LabelGraph.from_matrix(np.zeros((2, 2))).softmax(1).values.any()


def test_the_softmax_of_a_list_of_edges_has_the_gradient_of_the_slots():
    adjacency, weights = torch.tensor(MATRIX, requires_grad=True), torch.randn(3, 3)
    listed, padded = (LabelGraph.from_matrix(adjacency) for _ in range(2))
    graphs = listed, padded.with_values(padded.values)
    totals = ((graph.softmax(2).to_dense() * weights).sum() for graph in graphs)
    assert_near(*(torch.autograd.grad(total, adjacency)[0] for total in totals))


@EVERY_FORM
def test_to_converts_the_values_alone(make):
    graph = make().to(torch.float16)
    assert (graph.indices.dtype, graph.values.dtype) == (torch.int64, torch.float16)
    assert graph.to("meta").indices.is_meta
    with pytest.raises(TypeError, match="values must be float32"):
        graph.to(torch.int32)


def test_a_copy_does_not_take_a_stale_transpose():
    graph, h = slotted(), torch.ones(3, 1, requires_grad=True)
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
