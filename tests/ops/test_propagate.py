import pytest
import torch
from support import assert_near, assert_same_bits
from torch.fx.experimental.proxy_tensor import make_fx

from fastmlr import LabelGraph, propagate, sasc
from fastmlr.ops._runtime import routing

OP = "propagate"


def random_graph(n, k, device):
    return LabelGraph(torch.randint(n, (n, k), device=device), torch.rand(n, k, device=device))


def star(n, device):
    """A dense matrix with one full row, one full column, and an empty row and column."""
    matrix = torch.rand(n, n, device=device) * (torch.rand(n, n, device=device) < 2 / n)
    matrix[3], matrix[:, 5] = torch.rand(2, n, device=device) + 0.1
    matrix[7] = matrix[:, 8] = 0
    return matrix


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


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("op", "d"), [("propagate", 70), ("propagate", 2), ("sasc", 19)])
def test_the_dense_route_spreads_no_nan_in_either_pass(op, d, poison, backend, device):
    matrix = star(53, device)
    graph = LabelGraph.from_matrix(matrix).frozen()
    h, upstream = torch.randn(2, 53, d, device=device)
    clean = matrix.double() @ h.double(), matrix.T.double() @ upstream.double()
    h[50, 1] = upstream[50, 1] = poison
    with routing.forcing("dense"):
        if op == "sasc":
            out = sasc(graph, h.requires_grad_().T, backend=backend).T
        else:
            out = propagate(graph, h.requires_grad_(), backend=backend)
        (gradient,) = torch.autograd.grad(out, h, upstream)
    for result, truth, weights in zip((out, gradient), clean, (matrix, matrix.T), strict=True):
        truth[weights[:, 50] != 0, 1] = poison
        torch.testing.assert_close(result, truth.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_graph_with_no_edge_gives_the_residual(frozen, backend, device):
    graph = LabelGraph.from_matrix(torch.zeros(130, 130, device=device))
    h, residual = torch.randn(2, 130, 3, device=device)
    graph = graph.frozen() if frozen else graph
    out = propagate(graph, h.requires_grad_(), residual=residual, backend=backend)
    assert torch.equal(out, residual)
    assert not torch.autograd.grad(out.sum(), h)[0].any()


def test_gradients_reach_a_matrix_with_hubs(backend, device):
    matrix, (h, upstream) = star(40, device).requires_grad_(), torch.randn(2, 40, 5, device=device)
    propagate(LabelGraph.from_matrix(matrix), h, backend=backend).backward(upstream)
    assert_near(matrix.grad, upstream @ h.T * (matrix != 0))


@pytest.mark.large
def test_values_in_the_padding_of_a_hub_graph_count_and_get_gradients(backend, device):
    graph = LabelGraph.from_matrix(star(300, device))
    values = torch.rand_like(graph.values, requires_grad=True)
    graph, (h, upstream) = graph.with_values(values), torch.randn(2, 300, 5, device=device)
    assert graph._listed()[0].edge_count < 2000
    for _ in range(2):
        out = propagate(graph, h.requires_grad_(), backend=backend)
        results = [
            (x, *torch.autograd.grad(x, (h, values), upstream)) for x in (out, graph.to_dense() @ h)
        ]
        for pair in zip(*results, strict=True):
            assert_near(*pair)
        graph.indices[:, 100] = 9  # now it is no longer padding


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize("n", [20, 200])
def test_a_compiled_step_on_a_frozen_graph_builds_nothing(n, backend, device):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    matrix, names = star(n, device), []
    graph = LabelGraph.from_matrix(matrix).frozen()

    def compiler(module, _):
        names.extend(str(node.target) for node in module.graph.nodes if node.op == "call_function")
        return make_boxed_func(module.forward)

    def layer(h):
        return propagate(graph, h, negative_slope=0.2, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    h = torch.randn(n, 6, device=device, requires_grad=True)
    outputs = compiled(h), torch.nn.functional.leaky_relu(matrix @ h, 0.2)
    assert_near(*outputs)
    assert_near(*(torch.autograd.grad(out.sum(), h)[0] for out in outputs))
    operators = [name for name in names if "getitem" not in name]
    assert operators == ["fastmlr.propagate.default", "fastmlr.propagate_backward.default"]


@pytest.mark.large
@pytest.mark.parametrize("route", ["gather", "dense"])
def test_neither_autocast_nor_the_matmul_precision_touches_a_frozen_graph(route, backend, device):
    graph, h = random_graph(40, 30, device).frozen(), torch.randn(40, 70, device=device)
    with routing.forcing(route):
        plain = propagate(graph, h, backend=backend)
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast(device.type, dtype=torch.bfloat16):
                assert_same_bits(propagate(graph, h, backend=backend), plain)
        finally:
            torch.set_float32_matmul_precision("highest")


@pytest.mark.kernels_only
def test_values_swapped_for_another_shape_are_refused(backend, device):
    graph = random_graph(9, 3, device)
    graph.values.data = torch.rand(9, 2, device=device)
    with pytest.raises(ValueError, match=r"values must have .*shape \[9, 3\]"):
        propagate(graph, torch.randn(9, 4, device=device), backend=backend)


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
@pytest.mark.parametrize(
    "prepare", [lambda graph: graph, LabelGraph.frozen], ids=["plain", "frozen"]
)
def test_training_on_a_graph_made_under_inference_mode(prepare, backend, device):
    with torch.inference_mode():
        graph = prepare(random_graph(9, 3, device))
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


def test_a_frozen_graph_that_has_served_a_call_still_notices_every_difference():
    graph, h = random_graph(9, 3, "cpu").frozen(), torch.randn(9, 4, requires_grad=True)
    matrix = graph.to_dense()
    out = propagate(graph, h)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(propagate(graph, h), h, out, create_graph=True)
    for wrong, error in [
        ({"h": h.int()}, TypeError),
        ({"h": h.to_sparse()}, TypeError),
        ({"h": h.to("meta")}, ValueError),
        ({"h": h, "negative_slope": True}, TypeError),
        ({"h": h, "residual": h[1:]}, ValueError),
        ({"h": h, "backend": "fast"}, ValueError),
    ]:
        with pytest.raises(error, match=f"^{list(wrong)[-1]} must"):
            propagate(graph, **wrong)

    x = torch.randn(9, 4)
    negated = torch.complex(x, x).conj().imag  # −x, whose memory holds x
    assert_near(propagate(graph, negated), matrix @ -x)
    assert_near(propagate(graph, h, residual=negated), out - x)
    assert_near(torch.autograd.grad(propagate(graph, h), h, negated)[0], matrix.T @ -x)
    assert_near(torch.func.jvp(lambda y: propagate(graph, y), (x,), (2 * x,))[1], 2 * matrix @ x)
    assert_near(make_fx(lambda y: propagate(graph, y))(x)(2 * x), 2 * matrix @ x)
