import math

import pytest
import torch
from support import assert_near, assert_same_bits
from torch.nn import functional

from fastmlr import LabelIndices, linear_loss, nn
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.label_loss.rule import NAMED
from fastmlr.testing._ops import OPS

OP = "linear_loss"


@pytest.fixture
def layer(device):
    hidden, weight = torch.randn(7, 9, device=device), torch.randn(40, 9, device=device) / 3
    targets = (torch.rand(7, 40, device=device) < 0.1).float()
    return hidden.requires_grad_(), weight.requires_grad_(), targets


def test_equals_torchs_own_loss_with_weights_and_smoothing(layer, backend, device):
    hidden, weight, targets = layer
    bias, positives, classes = torch.rand(3, 40, device=device)
    rows = torch.rand(7, device=device)
    ours = linear_loss(
        *layer, bias=bias, pos_weight=positives, class_weight=classes, row_weight=rows,
        smoothing=0.1, backend=backend,
    )  # fmt: skip
    theirs = functional.binary_cross_entropy_with_logits(
        hidden @ weight.T + bias, 0.1 + 0.8 * targets, rows[:, None] * classes, pos_weight=positives
    )
    assert_near(ours, theirs)
    assert_near(*(torch.autograd.grad(x, weight)[0] for x in (ours, theirs)))


@pytest.mark.parametrize(
    ("loss", "module"),
    [
        ("bce", nn.PartialBCELoss()),
        ("asl", nn.AsymmetricLoss()),
        ("squared_hinge", nn.SquaredHingeLoss()),
        ("hill", nn.HillLoss()),
        ("splc", nn.SPLCLoss()),
        (None, nn.LSANLoss(smoothing=0.2, reduction="sum")),
        (None, nn.AsymmetricLoss(gamma_positive=0, gamma_negative=4, clip=0.1)),
    ],
)
def test_equals_the_module_on_the_full_logits(loss, module, layer, backend):
    hidden, weight, targets = layer
    known = torch.rand_like(targets) < 0.5
    ours = linear_loss(*layer, loss=loss or module, known=known, backend=backend)
    assert_near(ours, module(hidden.double() @ weight.double().T, targets, known))


def test_no_reduction_gives_each_entry(layer):
    losses = linear_loss(*layer, loss=nn.HillLoss(reduction="none"))
    assert_near(losses, nn.HillLoss(reduction="none")(layer[0] @ layer[1].T, layer[2]))


def test_a_subclass_with_its_own_formula_is_refused(layer):
    class Doubled(nn.HillLoss):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    with pytest.raises(TypeError, match="got Doubled"):
        linear_loss(*layer, loss=Doubled())


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
@pytest.mark.parametrize("loss", ["bce", "squared_hinge"])
def test_one_side_may_be_constant(frozen, loss, layer, backend):
    bias = torch.full_like(layer[1][:, 0], -4)
    sides = dict(zip(("hidden", "weight"), layer, strict=False))
    sides.pop(frozen).requires_grad_(False)
    gradients = [
        torch.autograd.grad(
            linear_loss(*layer, bias=bias, loss=loss, backend=name), [*sides.values()]
        )[0]
        for name in (backend, "reference")
    ]
    assert_near(*gradients)


@pytest.mark.parametrize("loss", NAMED)
def test_a_nan_weight_is_not_skipped_as_an_easy_negative(loss, layer, backend):
    layer[1].detach()[5, 0] = math.nan
    bias = torch.full_like(layer[1][:, 0], -20).detach()
    value = linear_loss(*layer, bias=bias, loss=loss, backend=backend)
    assert value.isnan()
    assert torch.autograd.grad(value, layer[1])[0][[4, 6]].isfinite().all()


@pytest.mark.parametrize("factor", [1, 0.25])
@pytest.mark.parametrize("loss", ["bce", "squared_hinge"])
@pytest.mark.parametrize("width", [9, 16])
def test_a_buffer_gets_the_gradient_added(factor, loss, width, layer, backend, device):
    hidden, weight = (torch.randn(n, width, device=device).div(3).requires_grad_() for n in (7, 40))
    options = {"bias": torch.full((40,), -4.0, device=device), "loss": loss, "reduction": "sum"}
    value = linear_loss(hidden, weight, layer[2], **options, backend="reference")
    truths = torch.autograd.grad(factor * value, (hidden, weight))
    buffer = torch.ones_like(weight)
    value = linear_loss(
        hidden, weight, layer[2], **options, weight_gradient=buffer, backend=backend
    )
    for passes in (1, 2):
        (factor * value).backward(retain_graph=True)
        assert_near(hidden.grad, passes * truths[0])
        assert_near(buffer - 1, passes * truths[1])
    assert weight.grad is None
    before = buffer.clone()
    with torch.no_grad():
        linear_loss(hidden, weight, layer[2], weight_gradient=buffer, backend=backend)
    assert_same_bits(buffer, before)


def test_a_buffer_zeroed_too_late_is_noticed():
    weight, buffer = torch.ones(3, 2, requires_grad=True), torch.zeros(3, 2)
    loss = linear_loss(torch.ones(3, 2), weight, torch.eye(3), weight_gradient=buffer)
    buffer.zero_()
    with pytest.raises(RuntimeError, match="zero it before the call"):
        loss.backward()


@pytest.mark.large
def test_a_buffer_under_compilation(layer):
    def step(hidden, weight, targets, buffer):
        return linear_loss(hidden, weight, targets, weight_gradient=buffer)

    buffer = torch.zeros_like(layer[1])
    torch.compile(step, fullgraph=True, backend="aot_eager")(*layer, buffer).backward()
    assert_near(buffer, torch.autograd.grad(linear_loss(*layer), layer[1])[0])


def test_the_module_is_a_linear_layer_that_can_take_targets():
    plain, head = torch.nn.Linear(4, 6), nn.LinearLoss(4, 6, pos_weight=torch.rand(6))
    head.load_state_dict(plain.state_dict())
    hidden, targets = torch.randn(2, 4), LabelIndices(torch.tensor([[1], [5]]))
    assert_same_bits(head(hidden), plain(hidden))
    theirs = torch.nn.BCEWithLogitsLoss(pos_weight=head.pos_weight)
    assert_near(head(hidden, targets), theirs(plain(hidden), targets.to_dense(6).float()))


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_the_vendors_route_keeps_float32_under_autocast_and_any_matmul_precision(precision):
    problem = OPS[OP](Case({"batch": 400, "n": 30, "d": 300}, options=("indices", "known")))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast("cpu"), torch.profiler.profile() as profile:
            results = problem.step(problem.ours("cpu"))
    finally:
        torch.set_float32_matmul_precision(before)
    assert any(x.name == "aten::mm" for x in profile.events()) == (precision == "highest")
    for name, truth in problem.truth().items():
        assert_near(results[name], truth, 1e-5)
