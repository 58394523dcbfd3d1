import pytest
import torch
from support import assert_near

from fastmlr import reference, smacof_stress

OP = "smacof_stress"


def padded(points, width, device, value=0.0):
    z = torch.tensor(points, dtype=torch.float32, device=device)
    return torch.nn.functional.pad(z, (0, width - z.shape[1]), value=value).requires_grad_()


@pytest.mark.parametrize("width", [2, 40])
def test_known_stress_with_coincident_points(width, backend, device):
    z = padded([[0, 0], [0, 0], [3, 4]], width, device)
    stress = smacof_stress(z, torch.ones(3, 3, device=device), backend=backend)
    stress.backward()
    assert_near(stress, 66, 1e-6)
    assert_near(z.grad[:, :2], [[-9.6, -12.8], [-9.6, -12.8], [19.2, 25.6]], 1e-6)


@pytest.mark.parametrize("width", [2, 256])
def test_close_points_far_from_the_origin(width, backend, device):
    z = padded([[1000, 1000]] * 30 + [[1000.125, 1000]] * 30, width, device, 1000)
    assert_near(smacof_stress(z, torch.zeros(60, 60, device=device), backend=backend), 28.125, 1e-6)


@pytest.mark.parametrize("width", [2, 40])
def test_all_points_equal(width, backend, device):
    z = torch.randn(width, device=device).expand(37, width).requires_grad_()
    dissimilarity, weights = torch.rand(2, 37, 37, device=device)
    stress = smacof_stress(z, dissimilarity, weights, backend=backend)
    stress.backward()
    assert_near(stress, (weights * dissimilarity**2).fill_diagonal_(0).sum())
    assert not z.grad.any()


@pytest.mark.parametrize("width", [2, 40])
def test_the_diagonal_is_ignored(width, backend, device):
    z = torch.randn(19, width, device=device, requires_grad=True)
    dissimilarity, weights = torch.rand(2, 19, 19, device=device)
    truth = reference.smacof_stress(z, dissimilarity, weights)
    dirty = (
        dissimilarity.clone().fill_diagonal_(torch.nan),
        weights.clone().fill_diagonal_(torch.inf),
    )
    stress = smacof_stress(z, *dirty, backend=backend)
    assert_near(stress, truth)
    assert_near(*(torch.autograd.grad(x, z)[0] for x in (stress, truth)))


@pytest.mark.parametrize("width", [2, 40])
def test_nan_stays_within_its_problem_and_its_pair(width, backend, device):
    z, dissimilarity = (
        torch.randn(3, 19, width, device=device),
        torch.rand(3, 19, 19, device=device),
    )
    z[0, 7, 1], dissimilarity[1, 4, 9] = torch.nan, torch.nan
    stress = smacof_stress(z.requires_grad_(), dissimilarity, backend=backend)
    stress.sum().backward()
    assert stress.isnan().tolist() == [True, True, False]
    assert z.grad[0].isnan().all()
    assert z.grad[1:].isnan().any(dim=2).nonzero().tolist() == [[0, 4], [0, 9]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_pair_matrices_may_have_their_own_dtype_and_be_shared(dtype, backend, device):
    z = torch.randn(2, 35, 6, device=device)
    dissimilarity = torch.rand(35, 35, device=device).to(dtype)
    weights = (1e-6 * torch.rand(2, 35, 1, device=device)).to(dtype).expand(2, 35, 35)  # subnormal
    stress = smacof_stress(z, dissimilarity, weights, backend=backend)
    assert stress.dtype == torch.float32
    assert_near(stress, reference.smacof_stress(z, dissimilarity, weights))


@pytest.mark.large
def test_a_view_whose_last_row_lies_past_element_two_to_the_31(backend, device):
    n, stride = 33, 2**26 + 8
    storage = torch.empty(n * stride, dtype=torch.float16, device=device)  # pages stay untouched
    dissimilarity = storage.as_strided((n, n), (stride, 1)).copy_(torch.rand(n, n))
    z = torch.randn(n, 8, device=device)
    truth = reference.smacof_stress(z, dissimilarity.contiguous())
    assert_near(smacof_stress(z, dissimilarity, backend=backend), truth)


@pytest.mark.kernels_only
def test_a_named_kernel_refuses_gradients_for_the_pair_matrices(backend, device):
    z, pairs = torch.randn(5, 2, device=device), torch.rand(5, 5, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="dissimilarity and weights"):
        smacof_stress(z, pairs, backend=backend)
    with torch.no_grad():
        assert_near(smacof_stress(z, pairs, backend=backend), reference.smacof_stress(z, pairs))


def test_auto_gives_gradients_for_the_pair_matrices(device):
    z = torch.tensor([[0.0], [3]], device=device)
    dissimilarity, weights = (torch.ones(2, 2, device=device, requires_grad=True) for _ in range(2))
    smacof_stress(z, dissimilarity, weights).backward()
    assert dissimilarity.grad.tolist() == [[0, -4], [-4, 0]]
    assert weights.grad.tolist() == [[0, 4], [4, 0]]


def test_every_kind_of_derivative_of_the_reference_agrees():
    z, dissimilarity = torch.randn(2, 3, 2).double(), torch.rand(3, 3).double()
    z[1, 2] = z[1, 0]  # a pair at distance 0

    def stress(z):
        return smacof_stress(z, dissimilarity)

    jacobian = torch.autograd.functional.jacobian(stress, z)
    assert not jacobian[0, 1].any()
    assert_near(torch.func.jacrev(stress)(z), jacobian, 1e-12)
    assert_near(torch.func.jacfwd(stress)(z), jacobian, 1e-12)
    direction, gradient = torch.randn_like(z), torch.func.grad(lambda z: stress(z).sum())
    direction[1, 2] = direction[1, 0]  # the pair stays together, so that differences apply
    differences = (gradient(z + 1e-6 * direction) - gradient(z - 1e-6 * direction)) / 2e-6
    product = torch.autograd.functional.hvp(lambda z: stress(z).sum(), z, direction)[1]
    assert_near(product, differences, 1e-6)
