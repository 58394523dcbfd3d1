import math

import pytest
import torch
from support import assert_near, assert_same_bits

from fastmlr import LabelIndices, nn
from fastmlr.ops.label_loss import label_loss, reference, rule
from fastmlr.ops.label_loss.rule import NAMED, Rule

OP = "label_loss"
MODULES = [
    nn.PartialBCELoss,
    nn.LSANLoss,
    nn.AsymmetricLoss,
    nn.SquaredHingeLoss,
    nn.HillLoss,
    nn.SPLCLoss,
]
UNUSUAL = [
    Rule(rule.ASL, gamma=0.5, negative_gamma=3.5, clip=0.2),
    Rule(rule.ASL, gamma=0.0, negative_gamma=0.0, clip=0.0),
    Rule(rule.ASL, gamma=0.0, negative_gamma=0.25, clip=0.0),
    Rule(rule.SPLC, gamma=0.5, margin=-2.0, threshold=0.0),
    Rule(rule.SPLC, gamma=0.0, threshold=1.0),
    Rule(rule.HILL, gamma=12.0, hill_weight=1.0),
    Rule(rule.LSAN, smoothing=0.2),
]


def with_gradient(function, logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    losses = function(logits, *arguments, reduction="none", **options)
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def test_soft_targets(backend, device):
    logits, targets = torch.tensor([[[4.0, -4]], [[0.95, 0.05]]], device=device)
    assert label_loss(logits, targets, backend=backend).item() == pytest.approx(0.21815, abs=1e-5)


@pytest.mark.parametrize("loss", [*NAMED.values(), *UNUSUAL], ids=str)
def test_each_entry_is_right_from_one_end_of_the_range_to_the_other(loss, backend, device):
    logits = torch.linspace(-80, 80, 641, device=device).add(0.01).expand(2, -1)
    targets = torch.tensor([[0.0], [1.0]], device=device).expand_as(logits)
    results = with_gradient(label_loss, logits, targets, loss=loss, backend=backend)
    truths = with_gradient(reference.label_loss, logits.double(), targets, loss=loss)
    torch.testing.assert_close(results, truths, rtol=1e-4, atol=1e-30, check_dtype=False)


@pytest.mark.parametrize("loss", NAMED)
def test_nan_is_never_a_silent_negative_and_spreads_no_further(loss, backend, device):
    logits = torch.tensor([[math.nan, -9, -9, -9]], device=device)
    targets = torch.tensor([[0, math.nan, math.nan, 0]], device=device)
    known = torch.tensor([[True, True, False, True]], device=device)
    losses, gradient = with_gradient(label_loss, logits, targets, known, loss=loss, backend=backend)
    assert losses.isnan().tolist() == [[True, True, False, False]]
    assert gradient[0, 2:].isfinite().all()


def test_a_sure_and_right_logit_may_be_infinite(backend, device):
    logits, targets = torch.tensor([[[math.inf, -math.inf]], [[1, 0]]], device=device)
    assert label_loss(logits, targets, backend=backend) == 0


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("loss", ["bce", "splc"])
def test_every_form_of_labels_gives_the_same_bits(loss, backend, device):
    logits = torch.randn(3, 40, device=device)
    positives = LabelIndices(torch.tensor([[39, 0, 0], [-1, -1, -1], [-1, 17, 2]], device=device))
    known = ~LabelIndices(torch.tensor([[0, 5], [-1, 38], [-1, -1]], device=device).int())

    def forms(labels):
        mask = labels.to_dense(40)
        dense = [mask, mask.long(), 2 * mask.char() - 1, mask.half(), mask.T.contiguous().T]
        return [labels, *dense, mask.to_sparse(), mask.float().to_sparse_csr(), mask.to_sparse(1)]

    results = [
        with_gradient(label_loss, logits, *pair, loss=loss, backend=backend)
        for pair in zip(forms(positives), forms(known), strict=True)
    ]
    assert_same_bits(results[1:], results[:1] * (len(results) - 1))


def test_a_batch_with_no_positive(backend, device):
    logits = torch.zeros(2, 3, device=device)
    for targets in (logits.to_sparse(), LabelIndices(logits.long()[:, :0])):
        assert_near(label_loss(logits, targets, backend=backend), math.log(2))


@pytest.mark.parametrize("index", [3, -2])
def test_an_index_out_of_range_is_not_ignored(index, backend, device):
    arguments = (
        torch.zeros(1, 3, device=device),
        LabelIndices(torch.tensor([[index]], device=device)),
    )
    if backend == "triton":
        assert label_loss(*arguments, backend=backend).isnan()
    elif device.type == "cpu":
        with pytest.raises((ValueError, RuntimeError), match=r"indices below 3|out of bounds"):
            label_loss(*arguments, backend=backend)


@pytest.mark.parametrize("module", MODULES)
def test_the_modules_have_second_derivatives_and_those_of_soft_targets(module):
    logits, targets = torch.randn(4, 5), torch.rand(4, 5)
    positives = (targets > 0.7).to_sparse()
    hessians = [
        torch.autograd.functional.hessian(lambda x: module()(x, positives), x)
        for x in (logits, logits.double())
    ]
    assert_near(*hessians)
    (gradient,) = torch.autograd.grad(module()(logits, targets.requires_grad_()), targets)
    assert gradient.all()


def test_the_consistency_loss_takes_sparse_and_soft_targets():
    logits, teacher = torch.tensor([[4.0, -4, 0]]), torch.tensor([[0.1, 0.1, 0.9]])
    loss, targets = nn.ConsistencyLoss(kappa=1, reduction="none"), torch.tensor([[0.95, 0.05, 0]])
    assert_near(loss(logits, teacher, 0.5, targets.to_sparse()), [[0.21815, 0.21815, math.log(2)]])
    assert loss(logits, teacher, 0.5, targets * math.nan).isnan().all()
