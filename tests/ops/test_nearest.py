import math

import pytest
import torch
from support import assert_near

from fastmlr import nearest
from fastmlr.ops._runtime import routing
from fastmlr.testing._ops import OPS

OP = "nearest"
METRICS = ["euclidean", "cosine"]
# A few queries and many take different routes.
query_counts = pytest.mark.parametrize("count", [1, 20])


@query_counts
def test_known_distances(count, backend, device):
    codebook = torch.tensor([[3.0, 4], [-2, 0], [0, 0], [5, 0]], device=device, requires_grad=True)
    queries = torch.tensor([1.0, 0], device=device).expand(count, 2)
    distances, indices = nearest(queries, codebook, 4, backend=backend)
    assert indices[-1].tolist() == [2, 1, 3, 0]
    assert_near(distances[-1], [1, 3, 4, 20**0.5], 1e-6)
    assert not distances.requires_grad
    distances, indices = nearest(queries, codebook, 4, metric="cosine", backend=backend)
    assert indices[-1].tolist() == [3, 0, 2, 1]
    assert_near(distances[-1], [0, 0.4, 1, 2], 1e-6)


@query_counts
@pytest.mark.parametrize("metric", METRICS)
def test_equal_rows_tie_to_the_lower_index_at_distance_zero(count, metric, backend, device):
    codebook = (torch.randn(20, 33, device=device) + 3).repeat(30, 1)
    distances, indices = nearest(codebook[:count], codebook, 17, metric=metric, backend=backend)
    assert not distances.any()
    assert torch.equal(indices.cpu(), torch.arange(count)[:, None] + 20 * torch.arange(17))


def test_binary_rows_tie_to_the_lower_index(backend, device):
    rows = (torch.rand(320, 24, device=device) < 0.3).float()
    squares = (rows[:20, None] - rows[20:]).square().sum(dim=2)
    indices = nearest(rows[:20], rows[20:], 10, backend=backend)[1]
    assert torch.equal(indices, squares.argsort(dim=1, stable=True)[:, :10])


@query_counts
def test_a_zero_query_is_at_cosine_distance_one_from_everything(count, backend, device):
    queries, codebook = torch.zeros(count, 9, device=device), torch.randn(90, 9, device=device)
    distances, indices = nearest(queries, codebook, 3, metric="cosine", backend=backend)
    assert distances.tolist() == [[1, 1, 1]] * count
    assert indices.tolist() == [[0, 1, 2]] * count


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("metric", METRICS)
def test_nan_ranks_first(count, metric, backend, device):
    queries, codebook = torch.randn(count, 9, device=device), torch.randn(90, 9, device=device)
    clean = nearest(queries, codebook[1:], 2, metric=metric, backend=backend)
    queries[0, 4], codebook[0, 2] = torch.nan, torch.nan
    distances, indices = nearest(queries, codebook, 3, metric=metric, backend=backend)
    assert indices[0].tolist() == [0, 1, 2]
    assert distances[0].isnan().all()
    assert distances[:, 0].isnan().all()
    assert not indices[:, 0].any()
    assert torch.equal(indices[1:, 1:], clean[1][1:] + 1)


@query_counts
def test_an_infinite_row_ranks_last(count, backend, device):
    codebook = torch.randn(5, 9, device=device)
    codebook[1, 2] = torch.inf
    distances, indices = nearest(torch.randn(count, 9, device=device), codebook, 5, backend=backend)
    assert (indices[:, -1] == 1).all()
    assert distances.isinf().sum(dim=0).tolist() == [0, 0, 0, 0, count]


def each_route(backend):
    """Forces the back end's routes in turn."""
    for route in OPS[OP].routes.get(backend, [None]):
        with routing.forcing(route):
            yield route


@pytest.mark.parametrize("scale", [2e19, 1e-25, 1e38, 2e-38])
def test_distances_whose_squares_leave_float32(scale, backend, device):
    rows = torch.tensor([[3.0], [2], [1]], device=device) * scale
    for route in each_route(backend):
        distances, indices = nearest(rows.new_zeros(1, 1), rows, 2, backend=backend)
        assert indices.tolist() == [[2, 1]], route
        assert torch.equal(distances[0], rows[[2, 1], 0])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.large
def test_rows_of_every_size_together(metric, backend, device):
    rows = torch.randn(40, 17, device=device) * torch.logspace(-36, 36, 40, device=device)[:, None]
    queries = rows[[0, 9, 39]] * (1 + torch.rand(3, 17, device=device))
    truth = nearest(queries.double(), rows.double(), 2, metric=metric)
    for route in each_route(backend):
        distances, indices = nearest(queries, rows, 2, metric=metric, backend=backend)
        assert torch.equal(indices[:, 0], truth[1][:, 0]), route
        assert_near(distances / truth[0], torch.ones(3, 2))


def test_exclude_takes_padding_repeats_and_entries_out_of_range(backend, device):
    rows = torch.arange(5.0, device=device)[:, None]
    exclude = [[-1] * 5, [1, 0, 1, -1, 0], [5, -5, 2**32, 2**32 + 1, -(2**63)], [4, 3, 0, 2, 2]]
    exclude = torch.tensor([*exclude, [0, 1, 2, 3, 4]], device=device)
    for route in each_route(backend):
        distances, indices = nearest(
            torch.zeros_like(rows), rows, 2, exclude=exclude, backend=backend
        )
        assert indices.tolist() == [[0, 1], [2, 3], [0, 1], [1, -1], [-1, -1]], route
        assert distances.tolist() == [[0, 1], [2, 3], [0, 1], [1, math.inf], [math.inf] * 2]
    assert nearest(rows, rows, 1, exclude=exclude[:, :0], backend=backend)[0].sum() == 0


def test_an_excluded_nan_stays_out_and_an_infinite_row_comes_before_a_missing_one(backend, device):
    rows = torch.tensor([[torch.nan], [torch.inf], [1.0]], device=device)
    exclude = torch.tensor([[0]], device=device)
    distances, indices = nearest(rows[2:], rows, 3, exclude=exclude, backend=backend)
    assert indices.tolist() == [[2, 1, -1]]
    assert distances.tolist() == [[0, math.inf, math.inf]]


def test_most_rows_excluded(backend, device):
    queries, rows = torch.randn(153, 8, device=device).split([3, 150])
    order = torch.rand(3, 150, device=device).argsort(dim=1)
    kept = order[:, :7].sort(dim=1).values
    closest = (queries[:, None] - rows[kept]).norm(dim=2).argsort(dim=1)[:, :4]
    indices = nearest(queries, rows, 4, exclude=order[:, 7:], backend=backend)[1]
    assert torch.equal(indices, kept.gather(1, closest))
