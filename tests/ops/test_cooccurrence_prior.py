import numpy as np
import pytest
import scipy.sparse
import torch
from support import assert_near, assert_same_bits

from fastmlr import cooccurrence_prior, topk_prior

OP = "cooccurrence_prior"
# Label 3 has no row, and label 4 occurs alone.
Y = np.array([[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 0, 0], [0, 0, 0, 0, 1]])


def with_stored_zeros(y):
    matrix = scipy.sparse.csr_array(np.ones_like(y))
    matrix.data = y.ravel()
    return matrix


def listed_twice(y):
    rows, labels = np.tile(y.nonzero(), 2)[:, ::-1]
    return scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, labels)), y.shape)


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda y: np.broadcast_to(y[::-1].astype(bool), y.shape),
        lambda y: y.astype(">f8"),
        lambda y: y.astype(np.uint16),
        scipy.sparse.csc_matrix,
        with_stored_zeros,
        listed_twice,
        torch.tensor,
        lambda y: torch.tensor(y).bool(),
        lambda y: torch.tensor(y).double().requires_grad_(),
        lambda y: torch.tensor(y).to_sparse(),
        lambda y: torch.tensor(y).float().to_sparse_csr(),
    ],
)
def test_known_answer_from_any_matrix(convert, backend):
    graph = cooccurrence_prior(convert(Y), 3, s=0.5, backend=backend)
    assert graph.indices.tolist() == [[0, 2, 1], [1, 0, 2], [2, 0, 1], [3, 0, 1], [4, 0, 1]]
    assert graph.values.dtype == torch.float32
    truth = [[0.5, 0.3, 0.2], [0.5, 1 / 3, 1 / 6], [0.5, 0.375, 0.125], [1, 0, 0], [1, 0, 0]]
    assert_near(graph.values, truth)


@pytest.mark.parametrize("tau", [None, 0.3, 1e-4])
def test_it_is_topk_prior_of_the_conditional_shares(tau, backend):
    y = (torch.rand(200, 30) < 0.1).float()
    similarity = y.T @ y / y.sum(dim=0)[:, None]
    truth = topk_prior(similarity, 25, tau=tau, metric="precomputed")
    graph = cooccurrence_prior(y, 25, tau=tau, backend=backend)
    assert torch.equal(graph.indices, truth.indices)
    assert_near(graph.values, truth.values)


@pytest.mark.parametrize(
    "empty", [torch.zeros(2, 3), scipy.sparse.csr_array((2, 3))], ids=["dense", "sparse"]
)
def test_no_positive_gives_the_identity(empty, backend):
    assert torch.equal(cooccurrence_prior(empty, 2, backend=backend).to_dense(), torch.eye(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_it_compiles_as_one_graph(dtype):
    def prior(y):
        graph = cooccurrence_prior(y, 3, tau=0.3)
        return graph.indices, graph.values

    y = torch.tensor(Y, dtype=dtype)
    assert_same_bits(torch.compile(prior, fullgraph=True, backend="aot_eager")(y), prior(y))
