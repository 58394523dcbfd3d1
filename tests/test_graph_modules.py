"""A module's graph survives what training code does to modules."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import scipy.sparse
import torch
import torch.distributed.checkpoint as dcp
from support import assert_near
from torch.optim import swa_utils

from fastmlr import LabelGraph, nn

N, WIDTH = 400, 4


def regular(n=N):
    return LabelGraph(torch.randint(n, (n, 6)), torch.rand(n, 6) / 3)


def with_hub(n=N):
    matrix = scipy.sparse.eye_array(n, format="lil", dtype=np.float32)
    matrix[np.random.randint(n)] = np.random.rand(n) / n
    return LabelGraph.from_matrix(matrix)


@pytest.fixture(params=[regular, with_hub])
def graph(request):
    return request.param


@pytest.fixture(params=["GraphConv", "SemanticAssociation"])
def make(request, graph):
    """Each call gives a module with other weights and another graph."""
    sizes = (WIDTH, WIDTH) if request.param == "GraphConv" else (WIDTH,)
    return lambda n=N, graph=graph: getattr(nn, request.param)(graph(n), *sizes)


def observed(module, n=N, dtype=torch.float32):
    """The output and the input's gradient."""
    h = torch.randn(n, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = module(h.requires_grad_())
    return torch.stack([out, *torch.autograd.grad(out, h, h)]).detach()


def graphs_of(module):
    return [layer.graph for layer in module.modules() if isinstance(layer, nn.GraphConv)]


def assert_one_frozen_graph(module):
    (held,) = set(graphs_of(module))
    assert held.frozen() is held


def test_casting_leaves_the_indices_alone(make):
    module = make(20_000)
    before = observed(module, 20_000)
    assert torch.equal(observed(module.type(torch.FloatTensor), 20_000), before)
    assert_near(observed(module.type(torch.DoubleTensor), 20_000, torch.float64), before)
    assert_near(observed(module.type(torch.HalfTensor), 20_000, torch.float16)[0], before[0], 1e-2)
    assert_one_frozen_graph(module)


@pytest.mark.parametrize("wrapper", ["ModelEmaV2", "ModelEmaV3", "AveragedModel"])
def test_the_average_of_an_unchanging_module_is_that_module(wrapper, make):
    module = make()
    if wrapper == "AveragedModel":
        rule = swa_utils.get_ema_avg_fn(0.9)
        average = swa_utils.AveragedModel(module, avg_fn=rule, use_buffers=True)
        update = average.update_parameters
    else:
        average = getattr(pytest.importorskip("timm.utils"), wrapper)(module, decay=0.9999)
        update = average.update
    for _ in range(100):
        update(module)
    assert_near(observed(average.module), observed(module))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_a_state_dict_replaces_the_graph(dtype, assign, make):
    module = make()
    for other in make(graph=regular), make(graph=with_hub):
        observed(module)
        state = other.state_dict()
        state |= {key: x.to(dtype) for key, x in state.items() if key.endswith("indices")}
        module.load_state_dict(state, assign=assign)
        assert torch.equal(observed(module), observed(other))
        assert_one_frozen_graph(module)


def test_a_state_dict_follows_the_edges_and_is_saved_as_plain_tensors(make):
    state = make().state_dict()
    assert max(x.numel() for x in state.values()) <= 6 * N
    torch.save(state, file := io.BytesIO())
    assert b"fastmlr" not in file.getvalue()
    for loaded in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
        copy.deepcopy(state),
    ):
        assert {type(x) for x in loaded.values()} == {torch.Tensor}
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def through_dcp(module, other, folder):
    dcp.save(other.state_dict(), checkpoint_id=folder, no_dist=True)
    dcp.load(module.state_dict(), checkpoint_id=folder, no_dist=True)


def through_accelerate(module, other, folder, device_map=None):
    safetensors.torch.save_file(other.state_dict(), file := folder / "model.safetensors")
    pytest.importorskip("accelerate").load_checkpoint_in_model(module, str(file), device_map)


def through_a_device_map(module, other, folder):
    through_accelerate(module, other, folder, {"": "cpu"})


def through_data(module, other, _):
    for own, given in zip(module.state_dict().values(), other.state_dict().values(), strict=True):
        own.data.copy_(given)


LOADERS = [through_dcp, through_accelerate, through_a_device_map, through_data]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("start", ["used", "emptied", "inference"])
def test_the_graph_loads_as_any_buffer(start, load, make, tmp_path):
    module, other = make(), make()
    observed(module)
    if start == "emptied":
        module = copy.deepcopy(module.to("meta"))
        if load is not through_a_device_map:
            module.to_empty(device="cpu")
    with torch.inference_mode(start == "inference" and load is through_data):
        load(module, other, tmp_path)
    assert torch.equal(observed(module), observed(other))
    assert torch.equal(observed(copy.deepcopy(module)), observed(other))
    assert_one_frozen_graph(module)


def test_a_bad_index_that_is_written_into_a_buffer_is_refused():
    layer = nn.GraphConv(regular(), WIDTH, WIDTH)
    layer.indices[0, 0] = N
    with pytest.raises(ValueError, match="indices must lie in"):
        observed(layer)


def test_an_ensemble_maps_over_its_graphs():
    layers = [nn.GraphConv(regular(), WIDTH, WIDTH) for _ in range(2)]
    h = torch.randn(N, WIDTH)
    states = torch.func.stack_module_state(layers)
    both = torch.vmap(lambda state: torch.func.functional_call(layers[0], state, h))(states)
    assert_near(both, torch.stack([layer(h) for layer in layers]).detach())


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x | {"indices": x["indices"] + N}, ValueError, "indices .*must"),
        (lambda x: x | {"indices": x["indices"] + 0.3}, ValueError, "whole numbers"),
        (lambda x: x | {"indices": x["indices"].bfloat16()}, ValueError, "whole numbers"),
        (lambda _: nn.GraphConv(with_hub(N - 1), 4, 4).state_dict(), RuntimeError, "399 labels"),
        (lambda x: {"linear.weight": x["linear.weight"]}, RuntimeError, "Missing.*indices"),
        (lambda x: x | {"other": x["values"]}, RuntimeError, "Unexpected.*other"),
    ],
)
def test_a_wrong_state_dict_is_refused_and_the_graph_kept(spoil, error, message, graph):
    layer = nn.GraphConv(graph(), 4, 4)
    before = layer.graph
    with pytest.raises(error, match=message):
        layer.load_state_dict(spoil(layer.state_dict()))
    assert layer.graph is before


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_on_the_meta_device_takes_a_state_dict(assign, make):
    module, other = make().to("meta"), make()
    assert module(torch.empty(N, WIDTH, device="meta")).is_meta
    if not assign:
        module.to_empty(device="cpu")
    module.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(observed(module), observed(other))


def test_the_graph_follows_buffers_that_are_moved_directly(graph):
    layer = nn.GraphConv(graph(), 4, 4)
    replica = layer._replicate_for_data_parallel()
    replica._buffers = {name: x.to("meta") for name, x in layer.named_buffers()}
    assert replica.graph.values.is_meta
    assert not layer.graph.values.is_meta


def test_copies_and_pickles_share_one_graph_between_layers(make):
    module = make()
    torch.save(module, file := io.BytesIO())
    for twin in copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(observed(twin), observed(module))
        assert_one_frozen_graph(twin)


def test_layers_made_from_one_graph_share_it_until_one_is_changed(graph):
    source = graph()
    first, second = (nn.GraphConv(source, 4, 4) for _ in range(2))
    assert first.graph is second.graph
    second.values = 2 * second.values
    assert torch.equal(second.graph.to_dense(), 2 * first.graph.to_dense())
    with pytest.raises(ValueError, match="constant"):
        second.values = second.values.requires_grad_()


def test_a_functional_call_takes_a_state_dict(make):
    module, other, h = make(), make(), torch.randn(N, WIDTH)
    before = module(h)
    assert torch.equal(torch.func.functional_call(module, other.state_dict(), h), other(h))
    assert torch.equal(module(h), before)
    assert_one_frozen_graph(module)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_compiled_module_sees_a_graph_that_is_loaded_later(make, tmp_path):
    torch.compiler.reset()
    module, other = make(), make()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for own, given in zip(module.state_dict().values(), other.state_dict().values(), strict=True):
        own[:] = given  # unannounced, like DistributedDataParallel's broadcast
    assert_near(observed(compiled), observed(other))
    for load in (
        lambda a, b, _: a.load_state_dict(b.state_dict()),
        through_dcp,
        through_a_device_map,
    ):
        load(module, other := make(), tmp_path)
        assert_near(observed(compiled), observed(other))


def test_an_exported_module_has_the_graph_that_was_loaded(graph, tmp_path):
    layer, other = (nn.GraphConv(graph(), WIDTH, WIDTH) for _ in range(2))
    through_a_device_map(layer, other, tmp_path)
    h = torch.randn(N, WIDTH)
    assert_near(torch.export.export(layer, (h,)).module()(h), other(h).detach())


@pytest.mark.filterwarnings("ignore")  # tracing is deprecated, and warns of each check
def test_a_traced_module_has_the_same_gradient(make):
    module = make()
    traced = torch.jit.trace(module, torch.randn(N, WIDTH), check_trace=False)
    assert torch.equal(observed(traced), observed(module))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GraphConv(regular(), WIDTH, WIDTH),
        lambda: nn.SemanticAssociation(with_hub(), WIDTH, depth=2),
    ],
    ids=["GraphConv", "SemanticAssociation"],
)
def test_export_to_onnx(make, tmp_path):
    from onnx.reference import ReferenceEvaluator

    module, (example, h) = make().eval(), torch.randn(2, N, WIDTH)
    torch.onnx.export(module, (example,), tmp_path / "m.onnx", input_names=["h"], verbose=False)
    (out,) = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"h": h.numpy()})
    assert_near(torch.tensor(out), module(h).detach())
