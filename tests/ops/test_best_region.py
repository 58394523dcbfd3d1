"""best_region: known answers, ties, NaN, and scores that cancel."""

import math
import sys

import pytest
import torch
from support import assert_near

from fastmlr import best_region, reference
from fastmlr.ops._runtime import bfloat16, routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.best_region.cases import PROBLEM

OP = "best_region"


@pytest.fixture
def run(backend, device):
    def run(regions, labels, temperature=None):
        regions, labels = (torch.as_tensor(x).float().to(device) for x in (regions, labels))
        found = best_region(regions, labels, temperature=temperature, backend=backend)
        return [x.cpu() for x in found]

    return run


def gradients(function, upstream, *inputs, **options):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves, **options)[0], leaves, upstream)


def test_without_competition_the_highest_product_wins(run):
    regions, labels = [[[5, 4], [0, 3]], [[-2, -1], [-1, -7]]], [[1, 0], [0, 1], [-1, 1]]
    scores, indices = run(regions, labels)
    assert scores.tolist() == [[5, 4, 3], [-1, -1, 1]]
    assert indices.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert run(regions, labels[:1], 3)[0].tolist() == [[0], [0]]  # a label alone has no rival


def test_with_competition_a_label_takes_the_region_where_it_leads(run):
    regions = 2 * torch.tensor([[[30.0, 10], [1, 7]]]).log()  # shares of 3/4, 1/4; and 1/8, 7/8
    scores, indices = run(regions, torch.eye(2), 2)
    assert indices.tolist() == [[0, 1]]
    assert_near(scores, torch.tensor([[2 * math.log(2 * 3 / 4), 2 * math.log(2 * 7 / 8)]]))


def test_the_gradient_is_the_winners_less_the_softmax(run):
    regions = torch.tensor([[[3.0, 1], [1, 1], [1, 7]]]).log()
    of_regions, of_labels = gradients(
        run, torch.tensor([[4.0, 8]]), regions, torch.eye(2), temperature=1
    )
    slopes = torch.tensor([[1.0, -1], [0, 0], [-1, 1]])  # 4 (1 − 3/4), and 8 (1 − 7/8)
    assert_near(of_regions[0], slopes)
    assert_near(of_labels, slopes.T @ regions[0])


@pytest.mark.parametrize("temperature", [None, 3])
def test_equal_regions_tie_and_the_first_wins(temperature, run):
    regions, labels = torch.randn(2, 7, 33), torch.randn(70, 33)
    scores, indices = run(regions.repeat(1, 15, 1), labels, temperature)
    assert torch.equal(indices, run(regions, labels, temperature)[1])
    assert scores.isfinite().all()


@pytest.mark.parametrize("temperature", [None, 3])
def test_a_nan_ranks_first_and_spoils_only_what_depends_on_it(temperature, run):
    regions, labels = torch.randn(3, 60, 5), torch.randn(70, 5)
    regions[1, [37, 55], 2] = math.nan
    scores, indices = run(regions, labels, temperature)
    assert scores.isnan().sum(dim=1).tolist() == [0, 70, 0]
    assert (indices[1] == 37).all()
    labels[66, 0] = math.nan
    scores, indices = run(regions[:1], labels, temperature)
    assert scores.isnan().sum() == (70 if temperature else 1)
    assert indices[0, 66] == 0


@pytest.mark.parametrize("temperature", [1e-3, 1e5])
def test_extreme_temperatures(temperature, run):
    regions, labels = torch.randn(2, 9, 8), torch.randn(70, 8)
    truth = reference.best_region(regions, labels, temperature=temperature)[0]
    assert_near(run(regions, labels, temperature)[0], truth)


def test_a_confident_region_keeps_its_small_gradient(run):
    inputs = torch.tensor([[1.0, 0]]), torch.tensor([[[15.0, 0]]]), torch.eye(2)
    slope = 1 / (1 + math.exp(15))
    assert_near(gradients(run, *inputs, temperature=1)[0], torch.tensor([[[slope, -slope]]]))


@pytest.mark.parametrize("kept", [0, 2**20])
@pytest.mark.parametrize("route", ["floats", "pairs"])
@pytest.mark.parametrize("shape", [(1, 3, 70, 33), (5, 3, 151, 33), (31, 33, 67, 32)], ids=str)
def test_bfloat16_is_read_and_written_in_place(shape, route, kept, monkeypatch):
    monkeypatch.setattr(sys.modules["fastmlr.ops.best_region"], "MOST_KEPT_SCORES", kept)
    monkeypatch.setattr(bfloat16, "UNIT", "AVX-512 BF16")  # which any processor can emulate
    case = Case(dict(zip(("batch", "r", "n", "d"), shape, strict=True)), options=("competition",))
    problem = PROBLEM(case, dtype=torch.bfloat16)
    with routing.forcing(route):
        assert max(problem.errors(problem.ours("cpu")).values()) < 1e-2


def test_pairs_of_bfloat16_inputs_give_exact_scores_to_a_sharp_softmax(monkeypatch):
    monkeypatch.setattr(bfloat16, "UNIT", "AVX-512 BF16")
    inputs = torch.randn(4, 9, 64).bfloat16(), torch.randn(50, 64).bfloat16()
    with routing.forcing("pairs"):
        scores = best_region(*inputs, temperature=0.05)[0]
    assert_near(scores, reference.best_region(*inputs, temperature=0.05)[0])


@pytest.mark.parametrize("shape", [(1, 2, 200), (3, 9, 200), (3, 40, 70)])
def test_the_gradient_is_the_same_from_a_kept_table_or_computed_again(shape, monkeypatch):
    (batch, r, n), module = shape, sys.modules["fastmlr.ops.best_region"]
    inputs = torch.randn(batch, n), torch.randn(batch, r, 21), torch.randn(n, 21) + 100
    truth = gradients(reference.best_region, *inputs, temperature=2)
    for most, kept in [(batch * r * n, batch * r * n), (batch * r * n - 1, 0)]:
        monkeypatch.setattr(module, "MOST_KEPT_SCORES", most)
        scores = best_region(inputs[1].clone().requires_grad_(), inputs[2], temperature=2)[0]
        assert scores.grad_fn.saved_tensors[1].numel() == kept
        for ours, expected in zip(
            gradients(best_region, *inputs, temperature=2), truth, strict=True
        ):
            assert_near(ours, expected)
