"""What the shared op tests do not reach of the graph kernels."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_near
from triton.runtime.errors import InterpreterError
from triton_kernels.branches import with_fault

from fastmlr import LabelGraph, propagate
from fastmlr._graph.ragged import piece_shift
from fastmlr.kernels import propagate as kernels
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.propagate import triton as _graph
from fastmlr.testing._ops import OPS


def test_a_label_that_is_everyones_neighbour_gets_its_gradient_from_pieces(device):
    problem = OPS["topk_prior"](Case({"n": 140, "d": 200, "k": 3}, options=("backward",)), device)
    embeddings = problem.inputs["source"].detach().add_(2)
    embeddings[5] = 7
    indices = problem.ours("reference")(embeddings)[1]
    assert (indices == 5).sum() > 2 << piece_shift(140, indices.numel())
    assert_accurate(problem, "triton")


@pytest.mark.parametrize("shortest", [1000, 8], ids=["in two runs", "in parts"])
def test_an_edge_gradient_over_many_slabs(shortest, device, monkeypatch):
    monkeypatch.setattr(_graph, "_SHORTEST_PART", shortest)
    h, upstream = torch.randn(2, 87, 3, 65, device=device)  # 87 × 3 slabs
    indices = torch.randint(3, (3, 2), device=device)
    gradient = _graph.edge_gradient(None, indices, h, upstream, None, None)
    assert_near(gradient, (upstream.double() @ h.double().mT).sum(dim=0).gather(1, indices))


def test_the_edge_gradient_of_a_small_graph_fills_the_card(monkeypatch):
    grids = []
    monkeypatch.setattr(_graph, "launch", lambda _, grid, *__, **___: grids.append(grid))
    h, indices = torch.empty(16, 80, 2048), torch.empty(80, 62, dtype=torch.int64)
    _graph.edge_gradient(None, indices, h, h, None, None)
    assert 2 * 132 <= grids[0][0] * grids[0][1] <= 4 * 132


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (Case({"n": 80, "k": 62, "d": 64}), ["dense_product"] * 2),
        (Case({"n": 900, "k": 9, "d": 64}), ["gather_listed"] * 2),
        (
            Case({"n": 900, "k": 9, "d": 64}, "hubs"),
            ["gather_listed", "sum_pieces", "gather_listed"],
        ),
    ],
    ids=str,
)
def test_a_frozen_graph_launches_only_what_it_needs(case, launches, device, monkeypatch):
    problem, names = OPS["propagate"](case, device), []
    monkeypatch.setattr(_graph, "launch", lambda kernel, *_, **__: names.append(kernel.fn.__name__))
    problem.step(problem.ours("triton"))
    assert names == launches


@pytest.mark.parametrize("index", [-1, 9, 2**32 + 1])
def test_an_index_overwritten_in_place_reads_nothing_and_gives_nan(index, device):
    values = torch.rand(9, 3, device=device, requires_grad=True)
    graph = LabelGraph(torch.randint(9, (9, 3), device=device), values)
    others = graph.with_values(values.detach().clone())
    others.values[4, 1] = 0
    incoming = others.to_dense().sum(dim=0)
    graph.indices[4, 1] = index
    h = torch.randn(9, 1, device=device, requires_grad=True)
    out = propagate(graph, h, backend="triton")
    out.sum().backward()
    assert out.isnan().nonzero().tolist() == [[4, 0]]
    assert values.grad.isnan().nonzero().tolist() == [[4, 1]]
    assert_near(h.grad[:, 0], incoming)


@pytest.mark.skipif(not routing.interpreting(), reason="only the interpreter checks addresses")
@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("& (slots < k)", "& (slots <= k)", "out of bounds"),
        (".to(tl.int64) * HEIGHT", ".to(tl.int64)", "a race between programs"),
    ],
)
def test_a_wrong_address_is_reported(right, wrong, report, monkeypatch, tmp_path):
    monkeypatch.setattr(_graph, "kernels", with_fault(kernels, right, wrong, tmp_path))
    with pytest.raises(InterpreterError, match=report):
        assert_accurate(
            OPS["propagate"](Case({"n": 40, "k": 3, "d": 5}, options=("unfrozen",))), "triton"
        )
