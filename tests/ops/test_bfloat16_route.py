"""The vendor's bfloat16 product. Where the processor has no instructions for it, torch emulates."""

import pytest
import torch
from support import assert_near
from torch.overrides import TorchFunctionMode

import fastmlr
from fastmlr.ops._runtime import bfloat16, routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.linear_loss import cpu_vendor
from fastmlr.testing._ops import OPS

LAYER = {"batch": 19, "n": 150, "d": 33}
CASES = [
    ("linear_loss", Case(LAYER)),
    ("linear_loss", Case(LAYER, options=("indices", "known", "asl", "sum"))),
    ("linear_loss", Case(LAYER, options=("unbiased", "strided"))),
    ("propagate", Case({"n": 150, "k": 9, "d": 33})),
    ("propagate", Case({"batch": 2, "n": 40, "k": 30, "d": 17}, options=("residual", "strided"))),
    ("sasc", Case({"batch": 19, "n": 150, "k": 40})),
]


class Products(TorchFunctionMode):
    """Notes the dtypes of torch's own products."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("linear", "matmul"):
            self.dtypes.add(result.dtype)
        return result


@pytest.fixture(autouse=True)
def _with_amx_and_small_chunks(monkeypatch):
    monkeypatch.setattr(bfloat16, "UNIT", "AMX")
    monkeypatch.setattr(cpu_vendor, "_CHUNK_LOGITS", 2**11)


def products_of(call):
    with Products() as products:
        call()
    return products.dtypes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize(("op", "case"), CASES, ids=str)
def test_it_is_right_to_bfloat16s_tolerance(op, case, dtype):
    problem = OPS[op](case, dtype=dtype)
    form = torch.autocast("cpu", enabled=dtype == torch.float32)(problem.ours("auto"))
    with routing.forcing("bfloat16"):
        assert products_of(lambda: form(**problem.inputs)) == {torch.bfloat16}
        results = problem.step(form)
    assert results["value"].dtype == (dtype if problem.keeps_dtype else torch.float32)
    for name, truth in problem.truth().items():
        assert_near(results[name], truth, 1e-2)


def test_it_applies_the_activation_in_both_passes():
    case = Case({"n": 70, "k": 30, "d": 35}, options=("leaky", "residual"))
    problem = OPS["propagate"](case, dtype=torch.bfloat16)
    with routing.forcing("bfloat16"):
        assert max(problem.errors(problem.ours("auto")).values()) < 1e-2


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("linear_loss", {"batch": 128, "n": 256, "d": 256}),
        ("sasc", {"batch": 128, "n": 256, "k": 64}),
    ],
)
def test_auto_takes_it_only_if_asked_and_able(op, shape, monkeypatch):
    problem = OPS[op](Case(shape))
    form = problem.ours("auto")

    def call():
        form(**problem.inputs)

    for _ in range(2):  # a frozen graph remembers its choices
        assert products_of(call) == set()
        assert products_of(torch.autocast("cpu", torch.float16)(call)) == set()
        assert products_of(torch.autocast("cpu")(call)) == {torch.bfloat16}
    monkeypatch.setattr(bfloat16, "UNIT", None)
    assert products_of(torch.autocast("cpu")(call)) == set()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_reaches_only_the_labels_with_an_edge_to_it(bad):
    graph = fastmlr.LabelGraph(torch.arange(20)[:, None], torch.ones(20, 1)).frozen()
    h = torch.ones(20, 16, dtype=torch.bfloat16)
    h[7, 3] = bad
    with routing.forcing("bfloat16"):
        out = fastmlr.propagate(graph, h.requires_grad_())
        (gradient,) = torch.autograd.grad(out, h, h.detach())
        smoothed = fastmlr.sasc(graph, h.T)
    for result in (out, gradient, smoothed.T):
        torch.testing.assert_close(result, h, equal_nan=True)


@pytest.mark.parametrize("index", [5, -2])
def test_a_label_out_of_range_is_refused(index):
    hidden, weight = (torch.ones(rows, 8, dtype=torch.bfloat16) for rows in (1, 5))
    with routing.forcing("bfloat16"), pytest.raises(ValueError, match="targets must hold label"):
        fastmlr.linear_loss(hidden, weight, fastmlr.LabelIndices(torch.tensor([[index]])))
