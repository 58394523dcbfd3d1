"""The sampled step, the row optimisers and the check on first use, on a real card."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from support import assert_near, assert_same_bits

import fastmlr
from fastmlr.ops._runtime import first_use, routing
from fastmlr.testing._step import STEPS, Setting
from fastmlr.testing._timing import capture

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.skipif(
        not (torch.cuda.is_available() and routing.has_kernels(GPU)),
        reason="needs an NVIDIA GPU of compute capability 8.0 or later",
    ),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]
SIZES = {"n": 30_011, "batch": 130, "d": 70, "negatives": 500, "device": GPU, "rate": 0.01}


def new_step(**changes):
    """Steps that are made so start alike, and draw the same labels."""
    step = STEPS["fastmlr"](Setting(**SIZES | {"backend": "triton"} | changes))
    torch.manual_seed(0)
    return step


@pytest.fixture(params=["RowAdam", "RowAdagrad"])
def optimiser(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def kind(request, optimiser):
    return {"optimiser": optimiser, "dtype": request.param}


def after_five_steps(step):
    return [step() for _ in range(5)][-1], step.hidden.grad, step.weight.detach()


def test_steps_follow_the_reference_and_repeat_their_bits(kind):
    ours = after_five_steps(new_step(**kind))
    for x, truth in zip(ours, after_five_steps(new_step(**kind, backend="reference")), strict=True):
        assert_near(x, truth, 1e-4 if kind["dtype"] == torch.float32 else 1e-2)
    assert_same_bits(after_five_steps(new_step(**kind)), ours)


def test_nothing_waits_for_the_device(kind):
    step = new_step(**kind)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        fastmlr.optim.clip_grad_norm_([step.weight, step.bias], 1e-6)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_replays_draw_new_labels_and_follow_the_rate_as_eager_steps_do(kind):
    weights = []
    for captured in (False, True):
        rate = torch.tensor(0.01, device=GPU)
        step = new_step(**kind, rate=rate)
        labels = next(step.batches)
        step.batches = iter(lambda labels=labels: labels, None)  # always this one tensor
        if not captured:
            step()  # as `capture` does before it records
        take_step = capture(step) if captured else step
        torch.manual_seed(1)
        for _ in range(4):
            labels.add_(7).remainder_(SIZES["n"])
            rate.mul_(0.5)
            take_step()
        weights.append(step.weight.detach())
    assert_near(weights[1], weights[0], 1e-5)


def test_the_docs_capture_trains():
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "wide-layers.md").read_text("utf-8")
    code = re.search(r"```python\n(def step.*?)```", page, re.DOTALL)[1]
    head = fastmlr.nn.LinearLoss(64, 5000, reduction="sum", negatives=500, device=GPU)
    x, y = torch.randn(3, 16, 64, device=GPU), torch.randint(5000, (3, 16, 1), device=GPU)
    names = {"head": head, "optimiser": fastmlr.optim.RowAdam(head.parameters(), 0.03)}
    names |= {"hidden": x[0], "positives": y[0], "batches": [(x[1], y[1]), (x[2], y[2])] * 50}
    exec(code, {"torch": torch, "fastmlr": fastmlr} | names)
    assert torch.equal(head(x[1]).argmax(dim=1), y[1, :, 0])


def test_a_compiled_loss_trains_as_the_eager_one_does(optimiser):
    torch.compiler.reset()
    step = new_step(optimiser=optimiser, negatives=SIZES["n"])  # all, as Inductor draws others
    step.loss = torch.compile(step.loss)
    truth = after_five_steps(new_step(optimiser=optimiser, negatives=SIZES["n"]))
    assert_near(after_five_steps(step)[2], truth[2])


def test_a_bad_index_changes_no_weight_and_a_later_step_says_so(optimiser):
    step = new_step(optimiser=optimiser)
    step()
    before, good = step.weight.detach().clone(), next(step.batches)
    step.batches = iter([good.index_fill(0, good.new_zeros(1), SIZES["n"]), good])
    assert step().isnan()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="left out"):
        step()
    assert_same_bits(step.weight.detach(), before)


def test_a_grad_scaler_skips_an_overflow_and_otherwise_changes_nothing(optimiser):
    step, scaler = new_step(optimiser=optimiser), torch.amp.GradScaler(GPU.type)
    labels = next(step.batches)
    for factor in (torch.inf, 1):
        torch.manual_seed(0)
        step.optimiser.zero_grad()
        scaler.scale(factor * step.loss(step.hidden, labels)).backward()
        scaler.step(step.optimiser)
        scaler.update()
    (truth := new_step(optimiser=optimiser))()
    assert_near(step.weight, truth.weight.detach(), 1e-6)


def test_three_million_labels_fit_6_gb_and_rows_past_32_bit_offsets_are_reached():
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB of free memory")
    before, n = torch.cuda.memory_allocated(), 3_000_000
    torch.cuda.reset_peak_memory_stats()
    step = new_step(n=n, d=768, batch=256, dtype=torch.bfloat16, optimiser="RowAdagrad")
    step.batches = iter([torch.full((256, 5), n - 1, device=GPU)])
    logit = step.hidden.detach().float().mean(dim=0)
    old = logit @ step.weight[-1].float()
    step()
    assert logit @ step.weight[-1].float() > old + 0.1
    assert torch.cuda.max_memory_allocated() - before < 6e9


def test_a_first_use_inside_a_capture_passes_and_disturbs_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FASTMLR_TRUST_KERNELS", raising=False)
    monkeypatch.setattr(first_use, "_verdicts", {})
    hidden, weight = torch.randn(2, 40, 32, device=GPU)
    truth = fastmlr.linear_topk(hidden, weight, 3, backend="triton")  # compiles the kernels
    state, graph = torch.get_rng_state(), torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="error"), torch.cuda.graph(graph):
        found = fastmlr.linear_topk(hidden, weight, 3)
    graph.replay()
    assert_same_bits(found, truth)
    assert len(list(tmp_path.rglob("linear_topk-*.json"))) == 1
    assert torch.equal(torch.get_rng_state(), state)
