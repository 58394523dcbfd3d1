import pytest
import torch
from support import assert_near

from fastmlr import dcca_penalty, nn, smacof_stress, topk_prior


def prior():
    return topk_prior(torch.randn(9, 4), 3)


@pytest.mark.parametrize("width", [3, 8])
def test_graph_conv_on_either_side_of_the_weight(width):
    graph, h, residual = prior(), torch.randn(2, 9, 5), torch.randn(2, 9, width)
    layer = nn.GraphConv(graph, 5, width, negative_slope=0.2)
    weight = layer.linear.weight
    truth = torch.nn.functional.leaky_relu(graph.to_dense() @ h @ weight.T, 0.2) + residual
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        out = function(h, residual)
        assert_near(out, truth)
        gradients = (torch.autograd.grad(x.sum(), weight, retain_graph=True) for x in (out, truth))
        assert_near(*(gradient[0] for gradient in gradients))


def test_graph_conv_loads_another_graph_after_training_on_its_own():
    layer, other = nn.GraphConv(prior(), 5, 5), nn.GraphConv(prior(), 5, 5)
    h = torch.randn(9, 5, requires_grad=True)
    layer(h).sum().backward()
    layer.load_state_dict(other.state_dict())
    assert_near(*(torch.autograd.grad(module(h).sum(), h)[0] for module in (layer, other)))
    assert layer.double()(h.double()).dtype == torch.float64
    with pytest.raises(ValueError, match="indices must lie in"):
        layer.load_state_dict(other.state_dict() | {"indices": torch.full((9, 3), 9)})


@pytest.mark.parametrize(
    ("reduction", "reduce"), [("none", torch.clone), ("mean", torch.mean), ("sum", torch.sum)]
)
def test_losses_reduce_over_the_batch(reduction, reduce):
    p, e, pairs = torch.randn(3, 6, 2), torch.randn(3, 6, 2), torch.rand(6, 6)
    stress, dcca = nn.StressLoss(reduction=reduction), nn.DCCALoss(alpha=2, reduction=reduction)
    assert_near(stress(p, pairs, pairs), reduce(smacof_stress(p, pairs, pairs)))
    assert_near(dcca(p, e), reduce(dcca_penalty(p, e, alpha=2)))


def test_an_unknown_reduction_is_refused():
    with pytest.raises(ValueError, match="reduction must be one of"):
        nn.StressLoss(reduction="average")
