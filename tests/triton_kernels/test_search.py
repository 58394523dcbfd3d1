"""What the shared tests do not reach of the kernels of nearest and linear_topk."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_near

from fastmlr import Codebook, nearest
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.nearest import triton as _nearest
from fastmlr.ops.nearest.cases import sized
from fastmlr.testing._ops import OPS


@pytest.fixture
def launches(monkeypatch):
    """The name and the grid of each launch, none of which is run."""
    seen = []
    for module in (_nearest, _nearest.scan):
        monkeypatch.setattr(
            module, "launch", lambda kernel, grid, *_, **__: seen.append((kernel.__name__, grid))
        )
    return seen


@pytest.mark.parametrize("count", [16, 200])
def test_few_queries_fill_the_card_and_a_codebook_is_not_packed_again(count, launches, device):
    book = Codebook(torch.empty(200_000, 1, device=device), backend="triton")
    launches.clear()
    nearest(torch.empty(count, 1, device=device), book, 10, backend="triton")
    packing, (_, (blocks, splits)), finishing = launches
    assert packing == ("pack_rows", (-(-count // 16),))  # the queries
    assert blocks * splits > 100
    assert finishing == ("finish_search", (count,))


def test_few_queries_read_plain_rows_in_place(launches, device):
    queries, rows = torch.empty(3, 1, device=device), torch.empty(999, 1, device=device)
    nearest(queries, rows, 1, backend="triton")
    assert [grid for name, grid in launches if name == "pack_rows"] == [(1,)]


def test_packed_rows_in_splits_with_rows_left_out(device):
    problem = OPS["linear_topk"](Case(sized(2, 520, 5, 3), options=("bias", "exclude")), device)
    with routing.forcing("packed"):
        assert_accurate(problem, "triton")


def test_queries_taken_in_parts(device, monkeypatch):
    monkeypatch.setattr(_nearest, "_QUERIES_AT_ONCE", 4)
    assert_accurate(OPS["nearest"](Case(sized(7, 9, 5, 3), options=("exclude",)), device), "triton")


def test_every_row_of_the_codebook_is_nearer_than_the_last(device):
    """Nothing can be discarded on arrival, so the buffers fill as fast as they can."""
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
