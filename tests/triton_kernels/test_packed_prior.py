"""The prior's hard cases again, through the routes that `auto` does not take for few labels."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from ops.test_prior import (  # noqa: F401
    OP,
    test_a_nan_embedding_is_everyones_first_neighbour,
    test_equal_rows_tie_across_tiles,
    test_one_slot_is_the_identity,
    test_the_length_of_an_embedding_does_not_matter,
    test_zero_and_orthogonal_embeddings_have_no_edges,
)
from support import assert_near

from fastmlr import topk_prior
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.testing._ops import OPS


@pytest.fixture(autouse=True, params=["packed", "vendor"])
def _route(request):
    with routing.forcing(request.param):
        yield


def test_nearly_parallel_embeddings(device):
    case = Case({"n": 30, "d": 150, "k": 30}, "offset", ("softmax", "backward"))
    assert_accurate(OPS[OP](case, device), "triton")


@pytest.mark.parametrize("_route", ["sliced", "packed"], indirect=True)
@pytest.mark.parametrize(("size", "partner"), [(1e-4, 0), (1e-8, 1)])
def test_cosines_too_small_for_a_product(size, partner, device):
    """Either all of a row's cosines are small, or their signs are lost beside a large one."""
    basis = torch.linalg.qr(torch.randn(24, 24, dtype=torch.float64))[0][:12]
    embeddings = basis + size * torch.randn(12, 24) + partner * basis.roll(6, 0) / 2
    ours, truth = (
        topk_prior(embeddings.float().to(device), 12, tau=0.3 if partner else None, backend=name)
        for name in ("triton", "reference")
    )
    assert_near(ours.to_dense(), truth.to_dense(), 1e-6)


@pytest.mark.parametrize("_route", ["sliced", "packed"], indirect=True)
def test_the_low_plane_is_dropped_only_where_tf32_is_allowed(device):
    problem = OPS[OP](Case({"n": 16, "d": 8, "k": 5}), device)
    assert problem.errors(problem.ours("triton"))["value"] < 1e-6
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert 1e-6 < problem.errors(problem.ours("triton"))["value"] < 1e-3
    finally:
        matmul.fp32_precision = before
