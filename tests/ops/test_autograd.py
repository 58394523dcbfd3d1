"""A gradient that is asked for is right, or the op raises."""

import pytest
import torch
from support import DIFFERENTIABLE, assert_near, assert_same_bits, output_of, small_problem
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.parametrize("op", DIFFERENTIABLE)


def as_function(problem, backend):
    """The op as a function of its last differentiable input, and that input."""
    name = [name for name, x in problem.inputs.items() if x.requires_grad and name != "residual"][
        -1
    ]
    others = {key: x.detach() for key, x in problem.inputs.items()}
    form = problem.ours(backend)
    return lambda x: output_of(form(**others | {name: x})), problem.inputs[name]


def test_the_reference_passes_gradcheck(op):
    function, x = as_function(small_problem(op, dtype=torch.float64), "auto")
    assert torch.autograd.gradcheck(
        function, x, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_two_backward_passes_with_an_expanded_gradient(op, backend, device):
    problem = small_problem(op, device)
    function, x = as_function(problem, backend)
    out = function(x)
    upstream = (problem.upstream[:1] if out.ndim else 0.7 * problem.upstream).expand_as(out)
    first, second = (torch.autograd.grad(out, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert_same_bits(first, second)
    assert_near(first, torch.autograd.grad(as_function(problem, "reference")[0](x), x, upstream)[0])


def test_the_last_backward_pass_spoils_no_earlier_gradient(op, backend, device):
    problem = small_problem(op, device)
    function, x = as_function(problem, backend)
    out = function(x)
    (first,) = torch.autograd.grad(out, x, torch.ones_like(out), retain_graph=True)
    (last,) = torch.autograd.grad(out, x, torch.full_like(out, 2))
    assert_same_bits(last, 2 * first)


def test_a_gradient_that_torch_knows_to_be_zero(op, backend, device):
    function, x = as_function(small_problem(op, device), backend)
    assert not torch.autograd.grad(function(x).sgn().sum(), x)[0].any()


@pytest.mark.kernels_only
def test_a_second_derivative_raises(op, backend, device):
    function, x = as_function(small_problem(op, device), backend)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(function(x).sum() + (x**3).sum(), x, create_graph=True)


@pytest.mark.kernels_only
def test_forward_mode_raises(op, backend, device):
    function, x = as_function(small_problem(op, device), backend)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        function(x)


@pytest.mark.kernels_only
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_gradient_through_vmap(op, backend, device):
    problem = small_problem(op, device)
    function, x = as_function(problem, backend)
    out = torch.vmap(function)(x[None])[0]
    assert_near(out, function(x))
    assert_near(*(torch.autograd.grad(y, x, problem.upstream)[0] for y in (out, function(x))))


def test_torch_func_takes_the_reference_or_says_to(op):
    problem = small_problem(op)
    function, x = as_function(problem, "auto")
    (truth,) = torch.autograd.grad(function(x), x, problem.upstream)
    assert_near(torch.func.grad(lambda x: (function(x) * problem.upstream).sum())(x), truth)
    direction = torch.randn_like(x)
    tangent = torch.func.jvp(function, (x.detach(),), (direction,))[1]
    assert_near((tangent * problem.upstream).sum(), (truth * direction).sum().item(), 1e-3)
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.func.grad(lambda x: as_function(problem, "cpu")[0](x).sum())(x)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "fastmlr":
            self.results[func.name()] = result
        return result


@pytest.mark.kernels_only
def test_no_gradient_work_under_no_grad(op, backend, device):
    problem = small_problem(op, device)
    with torch.no_grad(), KernelCalls() as calls:
        problem.ours(backend)(**problem.inputs)
    (result,) = calls.results.values()  # no transpose
    if output_of(result).ndim <= 1:  # a loss, whose kernel can give gradients with the value
        assert all(gradient.numel() == 0 for gradient in result[1:])
