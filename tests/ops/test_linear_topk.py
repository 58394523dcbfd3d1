import math

import pytest
import torch
from ops.test_nearest import each_route
from support import assert_near

from fastmlr import Codebook, linear_topk

OP = "linear_topk"


def test_known_scores(backend, device):
    layer = torch.nn.Linear(2, 4, device=device)
    layer.weight.data = torch.tensor([[3.0, 4], [-2, 0], [0, 0], [5, 0]], device=device)
    layer.bias.data = torch.tensor([0, 9, -math.inf, 0], device=device)
    hidden = torch.tensor([[1.0, 1], [0, 0]], device=device, requires_grad=True)
    for route in each_route(backend):
        scores, labels = linear_topk(hidden, layer.weight, 4, bias=layer.bias, backend=backend)
        assert labels.tolist() == [[0, 1, 3, 2], [1, 0, 3, 2]], route
        assert scores.tolist() == [[7, 7, 5, -math.inf], [9, 0, 0, -math.inf]]
        assert not scores.requires_grad


def test_missing_labels_come_after_those_that_a_bias_hides(backend, device):
    weight = torch.ones(3, 1, device=device)
    bias = torch.tensor([1, -math.inf, 0], device=device)
    exclude = torch.tensor([[0, -1]], device=device)
    scores, labels = linear_topk(weight[:1], weight, 3, bias=bias, exclude=exclude, backend=backend)
    assert labels.tolist() == [[2, 1, -1]]
    assert scores.tolist() == [[1, -math.inf, -math.inf]]


def test_equal_rows_tie_to_the_lower_label(backend, device):
    weight = torch.randn(7, 33, device=device).repeat(30, 1)
    labels = linear_topk(weight[:3], weight, 17, backend=backend)[1]
    assert torch.equal(labels.cpu(), torch.arange(3)[:, None] + 7 * torch.arange(17))


def test_nan_ranks_first(backend, device):
    hidden, weight = torch.randn(2, 9, device=device), torch.randn(20, 9, device=device)
    bias = torch.zeros(20, device=device)
    hidden[0, 4], weight[15, 2], bias[8] = torch.nan, torch.nan, torch.nan
    scores, labels = linear_topk(hidden, weight, 3, bias=bias, backend=backend)
    assert labels[0].tolist() == [0, 1, 2]
    assert labels[1, :2].tolist() == [8, 15]
    assert scores.isnan().tolist() == [[True] * 3, [True, True, False]]


@pytest.mark.parametrize(("scale", "score"), [(2e19, math.inf), (1e-25, 0)])
def test_scores_that_leave_float32_still_rank_in_order(scale, score, backend, device):
    weight = torch.tensor([[1.0], [-4], [3], [2]], device=device) * scale
    for route in each_route(backend):
        scores, labels = linear_topk(weight[:1], weight, 2, backend=backend)
        assert labels.tolist() == [[2, 3]], route
        assert scores.tolist() == [[score, score]]


def test_terms_that_overflow_and_cancel(backend, device):
    weight = torch.tensor([[1.0, -1], [1, -1]], device=device) * 2.0**70
    bias = torch.tensor([1.0, 2], device=device)
    scores, labels = linear_topk(weight[:1].abs(), weight, 1, bias=bias, backend=backend)
    assert (scores.item(), labels.item()) == (2, 1)


def test_a_weight_that_changes_is_read_afresh(backend, device):
    weight = torch.eye(3, device=device)
    hidden = weight[:1].clone()
    assert linear_topk(hidden, weight, 1, backend=backend)[1].item() == 0
    weight.data[2, 0] = 5
    assert linear_topk(hidden, weight, 1, backend=backend)[1].item() == 2


def test_a_cosine_codebook_is_refused():
    with pytest.raises(ValueError, match=r"^weight must .*, got .*'cosine'"):
        linear_topk(torch.ones(1, 2), Codebook(torch.ones(3, 2), metric="cosine"), 1)


@pytest.mark.parametrize("name", ["hidden", "weight", "bias"])
def test_any_float64_argument_gives_float64(name):
    arguments = {"hidden": torch.ones(1, 2), "weight": torch.ones(3, 2), "bias": torch.ones(3)}
    arguments[name] = arguments[name].double() + 1e-12
    scores = linear_topk(k=1, **arguments)[0]
    assert scores.dtype == torch.float64
    assert_near(scores - 3, [[1e-12 if name == "bias" else 2e-12]], 1e-3)
