"""The optimisers' kernels on each back end: what the cases of `fastmlr check` cannot show."""

import pytest
import torch
from support import assert_near, assert_same_bits

from fastmlr.optim import RowAdagrad, RowAdam

OP = "update_rows"
OPTIMISERS = [RowAdam, RowAdagrad]


def in_rows(rows, values, height):
    indices = torch.as_tensor(rows, dtype=torch.int64, device=values.device)[None]
    shape = height, *values.shape[1:]
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def test_dense_gradients_of_any_shape_take_adamws_steps(backend, device):
    def parameters():
        torch.manual_seed(0)
        found = [torch.randn(shape, device=device) for shape in [(), (5,), (3, 19), (2, 3, 2, 2)]]
        return [*found, found[2].T.clone(), found[3].clone(memory_format=torch.channels_last)]

    ours, theirs = parameters(), parameters()
    settings = {"lr": 0.1, "betas": (0.8, 0.95), "weight_decay": 0.2}
    optimisers = RowAdam(ours, **settings, backend=backend), torch.optim.AdamW(theirs, **settings)
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for optimiser in optimisers:
            optimiser.step()
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize(
    ("kind", "rival", "shape"),
    [(RowAdam, torch.optim.SparseAdam, (30, 5)), (RowAdagrad, torch.optim.Adagrad, (30,))],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_repeated_rows_take_the_steps_of_torchs_sparse_optimisers(
    kind, rival, shape, backend, device
):
    ours, theirs = (torch.ones(shape, device=device) for _ in range(2))
    optimisers = kind([ours], 0.1, backend=backend), rival([theirs], 0.1)
    for count in (20, 1, 40):
        values = torch.randn(count, *shape[1:], device=device)
        ours.grad = theirs.grad = in_rows(torch.randint(30, (count,)), values, 30)
        for optimiser in optimisers:
            optimiser.step()
    assert_near(ours, theirs)


def test_rows_that_catch_up_end_where_gradients_of_zero_leave_them(backend, device):
    ours, theirs = (torch.ones(20, 19, device=device) for _ in range(2))
    settings = {"lr": 0.1, "betas": (0.0, 0.9), "weight_decay": 0.5}
    optimiser = RowAdam([ours], **settings, catch_up=True, backend=backend)
    rival = torch.optim.AdamW([theirs], **settings)
    for share in [0.3, 0, 0.3, 1]:
        theirs.grad = (torch.randn(20, 19) * (torch.rand(20, 1) < share)).to(device)
        ours.grad = theirs.grad.to_sparse(1)
        optimiser.step()
        rival.step()
    assert_near(ours, theirs)
    assert "exp_avg" not in optimiser.state[ours]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_too_small_for_a_half_type_add_up(dtype, backend, device):
    def train():
        weight = torch.ones(8, 1027, dtype=dtype, device=device)
        weight[4:] = -1
        optimiser, rate = RowAdam([weight], backend=backend), torch.finfo(dtype).eps / 16
        optimiser.param_groups[0]["lr"] = rate
        for _ in range(4):
            weight.grad = weight.sign()
            optimiser.step()
        return (1 - weight.double().abs()) / rate

    steps = train()
    assert steps.mean().item() == pytest.approx(4, rel=0.06)  # the nearest value would leave 0
    assert_same_bits(steps, train())  # or the replicas of a model would drift apart


@pytest.mark.parametrize("kind", OPTIMISERS)
@pytest.mark.parametrize(
    ("rows", "value", "message"),
    [
        ([1, 9], 1, r"row 9, which is outside \[0, 9\)"),
        ([-1, 1], 1, "row -1"),
        ([1, 1], torch.nan, "NaN or an infinity"),
        ([1, 2], torch.inf, "NaN or an infinity"),
    ],
)
def test_a_bad_gradient_changes_nothing(kind, rows, value, message, backend, device):
    first, second = (torch.ones(9, 3, device=device) for _ in range(2))
    optimiser = kind([{"params": [first]}, {"params": [second]}], backend=backend)
    first.grad = torch.ones_like(first)
    second.grad = in_rows(rows, torch.full((2, 3), float(value), device=device), 9)
    if device.type == "cuda":  # it is not waited for, so the next step reports this one
        optimiser.step()
        torch.cuda.synchronize()
        message = "an earlier step was left out"
    with pytest.raises(ValueError, match=message):
        optimiser.step()
    assert (first == 1).all()
    assert (second == 1).all()
    assert not any(x.any() for state in optimiser.state.values() for x in state.values())
