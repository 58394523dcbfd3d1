import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from support import assert_near, assert_same_bits

from fastmlr import reference, topk_prior

OP = "topk_prior"
SIMILARITY = [[1, 0.8, 0.4, -0.2], [0.8, 1, 0.8, 0.1], [0.4, 0.8, 1, -0.5], [-0.2, 0.1, -0.5, 1]]


def test_known_prior(backend, device):
    similarity = torch.tensor(SIMILARITY, device=device)
    plain = topk_prior(similarity, 3, metric="precomputed", backend=backend)
    assert plain.indices.tolist() == [[0, 1, 2], [1, 0, 2], [2, 1, 0], [3, 1, 0]]
    assert plain.indices.dtype == torch.int64
    assert_near(plain.values[[0, 3]], [[0.8, 0.133333, 0.066667], [0.8, 0.2, 0]], 2e-6)
    fused = topk_prior(similarity, 3, tau=0.2, metric="precomputed", backend=backend)
    for graph in (fused, plain.softmax(0.2)):
        expected = [[0.942298, 0.033616, 0.024087], [0.952574, 0.047426, 0]]
        assert_near(graph.values[[0, 3]], expected, 2e-6)
        assert graph.values[3, 2] == 0


def test_identical_embeddings_tie_to_the_lower_index(backend, device):
    graph = topk_prior(torch.randn(7, device=device).expand(5, 7), 3, backend=backend)
    assert graph.indices[[0, 4]].tolist() == [[0, 1, 2], [4, 0, 1]]


def test_equal_rows_tie_across_tiles(backend, device):
    n, kinds, k = 290, 7, 50
    embeddings = torch.randn(kinds, 37, device=device)[torch.arange(n) % kinds]
    graph = topk_prior(embeddings, k, backend=backend)
    similarity = torch.corrcoef(torch.cat([embeddings[:kinds], -embeddings[:kinds]], dim=1))
    for row in (0, 150, n - 1):
        order = sorted(range(n), key=lambda j: (j != row, -similarity[row % kinds, j % kinds]))
        assert graph.indices[row].tolist() == order[:k]


@pytest.mark.parametrize("tau", [None, 0.2])
@pytest.mark.parametrize("n", [1, 9])
def test_one_slot_is_the_identity(n, tau, backend, device):
    graph = topk_prior(torch.randn(n, 4, device=device), 1, tau=tau, backend=backend)
    assert torch.equal(graph.to_dense(), torch.eye(n, device=device))


def test_the_authors_coco_prior(backend, device, data_folder):
    similarity = torch.from_numpy(np.load(data_folder / "clip-priors" / "coco.npy")).float()
    values = topk_prior(
        similarity.to(device), 62, tau=0.2, metric="precomputed", backend=backend
    ).values
    assert values[:, 0].mean().item() == pytest.approx(0.468, abs=5e-4)
    assert values[:, 1:].min().item() == pytest.approx(0.0087052, abs=1e-7)
    assert values[:, 1:].max().item() == pytest.approx(0.0087459, abs=1e-7)


@pytest.mark.parametrize("s", [0, 0.2, 0.95])
def test_a_tiny_temperature_stays_finite(s, backend, device):
    embeddings = torch.randn(30, 8, device=device, requires_grad=True)
    values = topk_prior(embeddings, 5, s=s, tau=1e-4, backend=backend).values
    assert_near(values.sum(dim=1), torch.ones(30), 1e-6)
    values.backward(torch.randn_like(values))
    assert embeddings.grad.isfinite().all()


def test_zero_and_orthogonal_embeddings_have_no_edges(backend, device):
    rows = [[1.0, 1, 0], [1, -1, 0], [0, 0, 0], [0, 0, 3]]
    embeddings = torch.tensor(rows, device=device, requires_grad=True)
    graph = topk_prior(embeddings, 3, tau=0.2, backend=backend)
    assert torch.equal(graph.to_dense(), torch.eye(4, device=device))
    assert graph.indices[2].tolist() == [2, 0, 1]
    graph.values.backward(torch.randn_like(graph.values))
    assert not embeddings.grad.any()


@pytest.mark.parametrize("width", [4, 16, 64])
def test_orthogonal_rows_whose_products_must_cancel(width, backend, device):
    """No zero does the work: every term is ±c, in rows whose lengths are irrational."""
    signs = torch.tensor(hadamard(width)[:12], dtype=torch.float32).repeat(1, 3)
    embeddings = (signs * torch.arange(1, len(signs) + 1)[:, None]).to(device)
    graph = topk_prior(embeddings, 3, tau=0.2, backend=backend)
    assert torch.equal(graph.to_dense(), torch.eye(len(signs), device=device))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_length_of_an_embedding_does_not_matter(scale, backend, device):
    embeddings = torch.randn(20, 9, device=device)
    graph = topk_prior(scale * embeddings, 5, backend=backend)
    assert_near(graph.to_dense(), reference.topk_prior(embeddings, 5).to_dense())


def test_nan_ranks_first_and_spreads_only_where_it_is_used(backend, device):
    similarity = torch.rand(70, 70, device=device)
    similarity[2, 66], similarity[3, 3], similarity[4, :] = torch.nan, torch.nan, -torch.inf
    graph = topk_prior(similarity, 4, metric="precomputed", backend=backend)
    assert graph.indices[2, 1] == 66
    assert graph.indices[4].tolist() == [4, 0, 1, 2]
    assert graph.values[2, 1:].isnan().all()
    assert graph.values.isnan().any(dim=1).nonzero().tolist() == [[2]]


def test_a_nan_embedding_is_everyones_first_neighbour(backend, device):
    embeddings = torch.randn(40, 6, device=device)
    embeddings[33, 2] = torch.nan
    graph = topk_prior(embeddings, 3, tau=0.3, backend=backend)
    assert graph.indices[33].tolist() == [33, 0, 1]
    assert (graph.indices[:33, 1] == 33).all()
    assert graph.values.isnan().all()


def test_negative_zero_ties_with_zero(backend, device):
    similarity = torch.tensor([0.0, -0.0, 0.0, -0.0], device=device).expand(4, 4)
    graph = topk_prior(similarity, 4, metric="precomputed", backend=backend)
    assert_same_bits(graph.indices[3].cpu(), torch.tensor([3, 0, 1, 2]))
