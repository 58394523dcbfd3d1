import pytest
import torch
from support import assert_near

from fastmlr import dcca_penalty, reference

OP = "dcca_penalty"


def test_known_penalty(backend, device):
    p = torch.tensor([[1.0, 2, 0]], device=device, requires_grad=True)
    e = torch.tensor([[0.0, 1, 0]], device=device, requires_grad=True)
    penalty = dcca_penalty(p, e, backend=backend)
    penalty.backward()
    assert_near(penalty, 12, 1e-6)
    assert_near(p.grad, [[10, 18, 0]], 1e-6)
    assert_near(e.grad, [[-2, -2, 0]], 1e-6)


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
@pytest.mark.parametrize("side", [0, 1])
def test_a_gradient_for_one_side_only(side, shape, backend, device):
    sides = [torch.randn(shape, device=device) for _ in range(2)]
    sides[side].requires_grad_()
    values = dcca_penalty(*sides, backend=backend), reference.dcca_penalty(*sides)
    assert_near(*(torch.autograd.grad(value, sides[side])[0] for value in values))


def test_one_tensor_as_both_sides(backend, device):
    x = torch.randn(9, 5, device=device, requires_grad=True)
    values = dcca_penalty(x, x, backend=backend), reference.dcca_penalty(x, x)
    assert_near(*(torch.autograd.grad(value, x)[0] for value in values))


def test_sides_of_two_dtypes_and_no_gram_term(backend, device):
    p, e = torch.randn(9, 5, device=device).bfloat16(), torch.randn(9, 5, device=device)
    assert_near(dcca_penalty(p, e, alpha=0, backend=backend), (p - e).square().sum())


def test_nan_stays_within_its_problem(backend, device):
    p, e = torch.randn(2, 2, 9, 5, device=device)
    e[1, 3, 2] = torch.nan
    penalty = dcca_penalty(p.requires_grad_(), e, backend=backend)
    penalty.sum().backward()
    assert penalty.isnan().tolist() == [False, True]
    assert p.grad.isnan().nonzero().tolist() == [[1, 3, 2]]
