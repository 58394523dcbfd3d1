"""What the shared op tests do not reach: every launch branch, and the limits of a GPU."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_near, assert_same_bits, each
from triton_kernels.branches import BRANCHES

from fastmlr import LabelGraph, propagate, topk_prior
from fastmlr.ops._runtime import scan as _scan
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.propagate import triton as _graph
from fastmlr.testing._ops import OPS


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_against_float64(name, device):
    op, case, dtype = BRANCHES[name]
    assert_accurate(OPS[op](case, device, dtype), "triton")


@pytest.mark.large
@pytest.mark.parametrize(("op", "case"), each("gpu_only"), ids=str)
def test_sizes_that_need_a_gpu(op, case, device):
    assert_accurate(OPS[op](case, device), "triton")


def test_a_label_that_is_everyones_neighbour_gets_its_gradient_from_pieces(device):
    problem = OPS["topk_prior"](Case({"n": 140, "d": 200, "k": 3}, options=("backward",)), device)
    embeddings = problem.inputs["source"].detach().add_(2)
    embeddings[5] = 7
    indices = problem.ours("reference")(embeddings)[1]
    assert (indices == 5).sum() >= 2 * _graph._SHORTEST_PIECE
    assert_accurate(problem, "triton")


@pytest.mark.parametrize("shortest", [1000, 8], ids=["in two runs", "in parts"])
def test_an_edge_gradient_over_many_slabs(shortest, device, monkeypatch):
    monkeypatch.setattr(_graph, "_SHORTEST_PART", shortest)
    h, upstream = torch.randn(2, 87, 3, 65, device=device)  # 87 × 3 slabs
    indices = torch.randint(3, (3, 2), device=device)
    gradient = _graph.edge_gradient(indices, h, upstream, None, indices.new_empty(0))
    assert_near(gradient, (upstream.double() @ h.double().mT).sum(dim=0).gather(1, indices))


def test_the_edge_gradient_of_a_small_graph_fills_the_card(monkeypatch):
    grids = []
    monkeypatch.setattr(_graph, "launch", lambda _, grid, *__, **___: grids.append(grid))
    h, indices = torch.empty(16, 80, 2048), torch.empty(80, 62, dtype=torch.int64)
    _graph.edge_gradient(indices, h, h, None, indices.new_empty(0))
    assert 132 <= grids[0][0] * grids[0][1] <= 2 * 132


@pytest.mark.parametrize(("rows", "n", "k"), [(3000, 13_000, 100), (17_000, 17_000, 32)])
def test_a_scan_ends_with_a_wave_that_is_mostly_full(rows, n, k):
    row_blocks, splits = _scan.plan_scan(torch.empty(rows, 1), n, k).grid
    programs = row_blocks * splits
    assert programs / (132 * -(-programs // 132)) > 2 / 3
    assert programs <= 132 or row_blocks > 132  # more splits only add to the selection


def test_a_similarity_whose_last_row_lies_past_element_2_to_the_31(device):
    storage = torch.empty(2**31 + 3, dtype=torch.float16, device=device)
    similarity = storage.as_strided((3, 3), (2**30, 1)).copy_(torch.rand(3, 3))
    graphs = [
        topk_prior(x, 3, metric="precomputed", backend="triton")
        for x in (similarity, similarity.contiguous())
    ]
    assert_same_bits(*(graph.to_dense() for graph in graphs))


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
