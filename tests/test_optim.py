"""The optimisers inside the rest of PyTorch. tests/ops/test_update_rows.py has their arithmetic."""

import copy
import io
import sys

import pytest
import torch
from measuring import extra_megabytes
from support import assert_near, assert_same_bits, run_python
from torch import nn

from fastmlr._core.sparse_gradients import guard_optimisers
from fastmlr.optim import RowAdagrad, RowAdam, clip_grad_norm_

each_optimiser = pytest.mark.parametrize("kind", [RowAdam, RowAdagrad])
BATCHES = torch.randint(50, (4, 12), generator=torch.Generator().manual_seed(0))


def network(sparse=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 6, sparse=sparse), nn.Linear(6, 2))


def loss_of(model, rows):
    return model(rows).square().sum()


def train(model, optimiser, batches=BATCHES):
    for rows in batches:
        optimiser.zero_grad()
        loss_of(model, rows).backward()
        optimiser.step()
    return model.state_dict()


def trained(kind):
    model = network()
    return train(model, kind(model.parameters(), 0.1))


@each_optimiser
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_resumes_from_its_state_dict_to_the_bit(kind, dtype):
    model, file = network().to(dtype), io.BytesIO()
    optimiser = kind(model.parameters(), 0.1, weight_decay=0.1, catch_up=True)
    train(model, optimiser)
    torch.save(optimiser.state_dict(), file)
    resumed, copies = copy.deepcopy(model), copy.deepcopy((model, optimiser))
    fresh = kind(resumed.parameters())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(fresh.state_dict()["state"], optimiser.state_dict()["state"])
    expected = train(model, optimiser)
    assert_same_bits(train(resumed, fresh), expected)
    assert_same_bits(train(*copies), expected)


def test_row_adam_carries_on_from_adamw():
    model = network(sparse=False)
    adamw = torch.optim.AdamW(model.parameters(), 0.1)
    train(model, adamw)
    other = copy.deepcopy(model)
    optimiser = RowAdam(other.parameters())
    optimiser.load_state_dict(adamw.state_dict())
    torch.testing.assert_close(train(other, optimiser), train(model, adamw))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, wider = network(), nn.Sequential(nn.Embedding(60, 6), nn.Linear(6, 2))
    optimiser = RowAdam(model.parameters(), 0.1)
    train(model, optimiser)
    before = copy.deepcopy(optimiser.state_dict()["state"])
    for kind, message in [(RowAdam, r"shape \[50, 6\]"), (RowAdagrad, "that of a RowAdam")]:
        train(wider, other := kind(wider.parameters()))
        with pytest.raises(ValueError, match=message):
            optimiser.load_state_dict(other.state_dict())
    assert_same_bits(optimiser.state_dict()["state"], before)
    assert optimiser.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("as_rate", [float, torch.tensor])
def test_groups_and_a_scheduler_act_as_on_adamw(as_rate):
    results = []
    for kind in (RowAdam, torch.optim.AdamW):
        model = network(sparse=False)
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3}]
        optimiser = kind(groups, as_rate(0.1), weight_decay=0)
        optimiser.add_param_group({"params": model[1].parameters(), "lr": as_rate(0.1)})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [0.1, 0.02], total_steps=9)
        for rows in BATCHES:
            train(model, optimiser, [rows])
            schedule.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


@each_optimiser
@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulated_gradients_give_the_step_of_the_whole_batch(kind, set_to_none):
    model = network()
    optimiser = kind(model.parameters(), 0.1)
    for rows in BATCHES:
        optimiser.zero_grad(set_to_none)
        optimiser.step(lambda rows=rows: [loss_of(model, x).backward() for x in rows.split(5)])
    torch.testing.assert_close(model.state_dict(), trained(kind))


@each_optimiser
def test_a_grad_scaler_unscales_and_skips_an_overflow(kind):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimiser = kind(model.parameters(), 0.1)
    for rows, factor in [(BATCHES[0], torch.inf), *((rows, 1) for rows in BATCHES)]:
        optimiser.zero_grad()
        scaler.scale(factor * loss_of(model, rows)).backward()
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() == 512
    torch.testing.assert_close(model.state_dict(), trained(kind))


@pytest.mark.parametrize("most", [0.5, 1e9])
def test_clipping_is_torchs_on_the_dense_gradients(most):
    ours, theirs = network(), network(sparse=False)
    for model in (ours, theirs):
        loss_of(model, BATCHES.flatten()).backward()
    norm = clip_grad_norm_(ours.parameters(), most)
    assert_near(norm, nn.utils.clip_grad_norm_(theirs.parameters(), most))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(mine.grad.to_dense(), other.grad)
    assert ours[0].weight.grad.is_sparse


@each_optimiser
def test_a_compiled_step_equals_the_eager_one(kind):
    torch.compiler.reset()
    model = network()
    optimiser = kind(model.parameters(), 0.1)

    @torch.compile(backend="aot_eager")
    def finish():
        clip_grad_norm_(model.parameters(), 1e9)
        optimiser.step()
        optimiser.zero_grad()

    for rows in BATCHES:
        loss_of(model, rows).backward()
        finish()
    assert_same_bits(model.state_dict(), trained(kind))


@each_optimiser
def test_off_the_cpu_a_step_reads_no_value(kind):
    """Meta tensors have none, so whatever would stop a CUDA graph's capture raises here."""
    weight, rows = torch.empty(9, 4, device="meta"), torch.empty(1, 3, dtype=int, device="meta")
    weight.grad = torch.sparse_coo_tensor(rows, weight[:3], (9, 4), check_invariants=False)
    optimiser = kind([weight], torch.empty((), device="meta"), catch_up=True)
    assert clip_grad_norm_(weight, 1).is_meta
    optimiser.step()
    assert optimiser.state[weight]["step"].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_optimiser
def test_a_captured_step_follows_its_gradient_and_rate(kind):
    weights = [torch.ones(50, 6, device="cuda") for _ in range(2)]
    rows, values, rate = BATCHES[:1].cuda(), torch.randn(12, 6).cuda(), torch.tensor(0.1).cuda()
    captured, eager = (kind([weight], rate) for weight in weights)
    for weight in weights:
        weight.grad = torch.sparse_coo_tensor(rows, values, (50, 6), check_invariants=False)
    captured.step()
    eager.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for batch in BATCHES:
        rows.copy_(batch), values.normal_(), rate.mul_(0.5)
        graph.replay()
        eager.step()
    assert_same_bits(*weights)


def test_a_step_spoils_a_backward_pass_that_saved_the_weight():
    weight = nn.Parameter(torch.ones(3))
    loss, weight.grad = weight.square().sum(), torch.ones(3)
    RowAdam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_adagrad_adds_one_number_a_row():
    weight = torch.zeros(10**6, 16)
    rows = torch.arange(0, 10**6, 1000)[None]
    weight.grad = torch.sparse_coo_tensor(
        rows, torch.ones(1000, 16), weight.shape, check_invariants=True
    )
    assert extra_megabytes(RowAdagrad([weight]).step) < 12


def test_training_does_not_import_the_compiler():
    code = (
        "import sys, torch, fastmlr; w = torch.ones(2); o = fastmlr.optim.RowAdam([w]);"
        "o.zero_grad(); w.grad = w + 1; o.step(); print('torch._dynamo' in sys.modules)"
    )
    assert run_python(code).split() == ["False"]


@pytest.mark.parametrize(
    "wrong",
    [{"lr": -1}, {"lr": torch.ones(2)}, {"eps": 0}, {"weight_decay": -1}, {"backend": "fast"},
     {"betas": (0.9, 1)}, {"betas": 0.9}],
    ids=str,
)  # fmt: skip
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must"):
        RowAdam([torch.ones(1)], **wrong)


def test_a_gradient_that_is_sparse_in_its_columns_is_refused():
    weight = torch.ones(3, 3)
    weight.grad = torch.eye(3).to_sparse()
    with pytest.raises(ValueError, match="got 2 sparse dimensions"):
        RowAdam([weight]).step()


@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"weight_decay": 0.1})]
)
def test_torchs_optimisers_refuse_a_sparse_gradient_before_they_change_a_weight(kind, settings):
    guard_optimisers()
    model = network()
    optimiser = kind([{"params": layer.parameters()} for layer in model[::-1]], **settings)
    with pytest.raises(RuntimeError, match=r"fastmlr\.optim\.RowAdam"):
        train(model, optimiser)
    assert_same_bits(model.state_dict(), network().state_dict())
    train(model, torch.optim.SGD(model.parameters()))
