import pytest
import torch
from support import assert_near, assert_same_bits

from fastmlr import LabelGraph, propagate, sasc

OP = "propagate"


def random_graph(n, k, device):
    return LabelGraph(torch.randint(n, (n, k), device=device), torch.rand(n, k, device=device))


@pytest.mark.parametrize("slope", [None, 0.2, 0, -0.5])
def test_equals_the_dense_product(slope, backend, device):
    graph = random_graph(11, 7, device)  # with repeated indices, which add up
    h, residual = torch.randn(2, 2, 11, 5, device=device).unbind()
    out = propagate(
        graph, h.requires_grad_(), negative_slope=slope, residual=residual, backend=backend
    )
    truth = graph.to_dense().double() @ h.double()
    truth = (truth if slope is None else torch.where(truth > 0, truth, slope * truth)) + residual
    assert_near(out, truth)
    assert_near(*(torch.autograd.grad(x.sum(), h)[0] for x in (out, truth)))


def test_sasc_is_the_product_with_the_transpose(backend, device):
    graph, probabilities = random_graph(11, 3, device), torch.rand(4, 11, device=device)
    out = sasc(graph, probabilities, backend=backend)
    assert out.is_contiguous()
    assert_near(out, probabilities.double() @ graph.to_dense().double().T)


def test_the_output_may_be_changed_in_place(backend, device):
    graph, h = random_graph(9, 3, device), torch.randn(9, 4, device=device, requires_grad=True)
    plain, changed = (propagate(graph, h, negative_slope=0.2, backend=backend) for _ in range(2))
    gradients = (torch.autograd.grad(x.sum(), h)[0] for x in (-plain, changed.neg_()))
    assert_near(*gradients)


@pytest.mark.parametrize("k", [2, 12])
def test_nan_reaches_only_the_rows_that_read_it(k, backend, device):
    indices = torch.randint(1, 16, (16, k), device=device)
    indices[5, 0] = 0
    h = torch.randn(16, 70, device=device)
    h[0, 3] = torch.nan
    graph = LabelGraph(indices, torch.rand(16, k, device=device))
    out = propagate(graph, h, negative_slope=0.2, backend=backend)
    assert out.isnan().nonzero().tolist() == [[5, 3]]


@pytest.mark.parametrize(
    ("n", "passes"), [(300, 2), pytest.param(5000, 20, marks=pytest.mark.large)]
)
def test_everyone_pointing_at_one_label_gives_the_same_bits(n, passes, backend, device):
    graph = LabelGraph(torch.zeros(n, 4, dtype=int, device=device), torch.rand(n, 4, device=device))
    h, upstream = torch.randn(2, n, 24, device=device).unbind()
    out = propagate(graph, h.requires_grad_(), backend=backend)
    first, *rest = (
        torch.autograd.grad(out, h, upstream, retain_graph=True)[0] for _ in range(passes)
    )
    assert all(torch.equal(first, gradient) for gradient in rest)
    assert_near(first[0], graph.values.double().sum(dim=1) @ upstream.double())
    assert not first[1:].any()


@pytest.mark.large
def test_a_million_equal_edges_add_up_accurately(backend, device):
    n, k = 50_000, 20
    values = torch.full((n, k), 0.1, device=device)
    h = torch.ones(n, 1, device=device, requires_grad=True)
    propagate(LabelGraph(values.long(), values), h, backend=backend).sum().backward()
    assert_near(h.grad[0], [n * k * 0.1])


def test_training_after_inference_mode(backend, device):
    graph, h = random_graph(9, 3, device), torch.randn(9, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        propagate(graph, h, backend=backend)
    propagate(graph, h, backend=backend).sum().backward()
    assert_near(h.grad, graph.to_dense().sum(dim=0)[:, None].expand(9, 4))


@pytest.mark.kernels_only
def test_training_on_a_graph_made_under_inference_mode(backend, device):
    with torch.inference_mode():
        graph = random_graph(9, 3, device)
    h = torch.randn(9, 1, device=device, requires_grad=True)
    propagate(graph, h, backend=backend).sum().backward()
    assert_near(h.grad, graph.to_dense().sum(dim=0)[:, None])


@pytest.mark.kernels_only
def test_the_transpose_is_cached_until_the_indices_change(backend, device):
    graph, h = random_graph(9, 3, device), torch.randn(9, 1, device=device)
    propagate(graph, h, backend=backend)
    assert graph._structure._cache is None
    propagate(graph, h.requires_grad_(), backend=backend)
    cache = graph._structure._cache
    propagate(graph.with_values(2 * graph.values), h, backend=backend)
    assert graph._structure._cache is cache is not None

    graph.indices.copy_(torch.randint(9, (9, 3)))
    propagate(graph, h, backend=backend).sum().backward()
    assert_near(h.grad, graph.to_dense().sum(dim=0)[:, None])


def test_the_result_takes_the_dtype_of_the_features(backend, device):
    graph, h = random_graph(9, 3, device), torch.randn(9, 4, device=device)
    out = propagate(graph.to(torch.float64), h.bfloat16(), residual=h, backend=backend)
    assert out.dtype == torch.bfloat16
    assert_near(out, graph.to_dense() @ h.bfloat16().float() + h, 1e-2)
    assert sasc(graph, h.T.half(), backend=backend).dtype == torch.float16


@pytest.mark.large
def test_compiled_with_the_input_as_residual(backend, device):
    graph, h = random_graph(9, 3, device), torch.randn(9, 4, device=device, requires_grad=True)

    def layer(h):
        return propagate(graph, h, residual=h, backend=backend)

    outputs = [f(h) for f in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    assert_same_bits(*outputs)
    assert_near(*(torch.autograd.grad(out.sum(), h)[0] for out in outputs))
