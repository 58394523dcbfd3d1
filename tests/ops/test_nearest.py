import pytest
import torch
from support import assert_near

from fastmlr import nearest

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
