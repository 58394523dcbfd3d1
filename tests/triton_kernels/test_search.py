"""What the shared tests do not reach of the kernels of nearest and linear_topk."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_near
from triton_kernels.branches import with_fault

from fastmlr import Codebook, nearest
from fastmlr.kernels import nearest as kernels
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.nearest import triton as _nearest
from fastmlr.ops.nearest.cases import sized
from fastmlr.testing._ops import OPS


@pytest.fixture
def launches(monkeypatch):
    """The name and the grid of each launch, none of which is run."""
    seen = []
    for module in (_nearest, _nearest.gpu_selection):
        monkeypatch.setattr(
            module, "launch", lambda kernel, grid, *_, **__: seen.append((kernel.__name__, grid))
        )
    return seen


def test_a_codebook_is_not_packed_again(launches, device):
    book = Codebook(torch.empty(999, 1, device=device), backend="triton")
    launches.clear()
    nearest(torch.empty(48, 1, device=device), book, 10, backend="triton")
    assert [name for name, _ in launches] == [
        "pack_rows",
        "packed_tiles",
        "refine_tiles",
        "finish_search",
    ]
    assert launches[0][1] == (3,)  # the queries, 16 to a program


def test_few_queries_fill_the_card_and_pack_nothing(launches, device):
    queries, rows = torch.empty(3, 1, device=device), torch.empty(200_000, 1, device=device)
    nearest(queries, rows, 1, metric="cosine", backend="triton")
    assert [name for name, _ in launches] == [
        "find_centre",
        "in_place_tiles",
        "refine_tiles",
        "finish_search",
    ]
    assert launches[1][1][0] > 1000


@pytest.mark.parametrize("route", ["in place", "packed"])
@pytest.mark.parametrize("data", ["duplicates", "clusters"])
def test_hard_data_is_not_measured_pair_by_pair(data, route, device, monkeypatch, tmp_path):
    """With that last resort taken out, the results are still right."""
    faulty = with_fault(kernels, "if rounds > 0:", "if rounds > 2:", tmp_path)
    monkeypatch.setattr(_nearest, "finish_search", faulty.finish_search)
    with routing.forcing(route):
        assert_accurate(OPS["nearest"](Case(sized(5, 128, 20, 3), data), device), "triton")


def test_a_few_near_rows_whose_products_rank_them_wrongly(device):
    """Too few to a tile for a float64 product, and in two windows of the table."""
    rows = torch.randn(700, 8, device=device)
    query, near = rows[:1].clone(), [0, 130, 260, 390, 520, 650]
    rows[near] = query + 1e-5 * torch.arange(6, 0, -1, device=device)[:, None]
    assert nearest(query, rows, 2, backend="triton")[1].tolist() == [[650, 520]]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_float32_queries_on_a_codebook_of_a_half_type(metric, device):
    queries, rows = torch.randn(3, 9, device=device), torch.randn(40, 9, device=device).bfloat16()
    book = Codebook(rows, metric=metric, backend="triton")
    with routing.forcing("packed"):
        distances, indices = nearest(queries, book, 4, backend="triton")
    truth = nearest(queries, rows, 4, metric=metric, backend="reference")
    assert torch.equal(indices, truth[1])
    assert_near(distances, truth[0])


def test_every_row_of_the_codebook_is_nearer_than_the_last(device):
    """The best rows share a few groups, so the groups' minima rule out little."""
    codebook = torch.randn(500, 6, device=device)
    codebook = codebook[codebook.norm(dim=1).argsort(descending=True)]
    indices = nearest(torch.zeros(1, 6, device=device), codebook, 40, backend="triton")[1]
    assert indices.tolist() == [list(range(499, 459, -1))]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_distances_far_outside_the_range_of_float16(scale, device):
    queries, codebook = torch.randn(45, 9, device=device).split([5, 40])
    distances, indices = nearest(scale * queries, scale * codebook, 4, backend="triton")
    truth = nearest(queries, codebook, 4, backend="reference")
    assert torch.equal(indices, truth[1])
    assert_near(distances / scale, truth[0])
