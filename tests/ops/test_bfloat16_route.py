"""The routes that multiply in bfloat16. A processor without such instructions emulates them."""

import pytest
import torch
from support import assert_near, assert_same_bits
from torch.overrides import TorchFunctionMode

import fastmlr
from fastmlr.ops._runtime import bfloat16, cpu, routing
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
IN_PAIRS = [  # odd sizes leave a last element without a partner
    *CASES,
    ("linear_loss", Case({"batch": 271, "n": 99, "d": 64}, options=("known", "weighted"))),
    ("linear_loss", Case(LAYER | {"n": 1003, "negatives": 70}, options=("indices",))),
    ("propagate", Case({"n": 75, "k": 50, "d": 131}, options=("unfrozen",))),
    *(
        ("best_region", Case({"batch": batch, "r": r, "n": n, "d": d}, options=options))
        for batch, r, n, d in ((5, 3, 151, 33), (3, 21, 70, 271), (31, 33, 67, 64))
        for options in ((), ("competition",), ("competition", "frozen"))
    ),
]
EACH_ROUTE = pytest.mark.parametrize("route", ["pairs", "bfloat16"])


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


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(("op", "case"), IN_PAIRS, ids=str)
def test_pairs_are_rounded_under_autocast_alone(op, case, instruction_set, monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", instruction_set)
    problem = OPS[op](case)
    form = problem.ours("auto")
    with routing.forcing("pairs"):
        assert max(problem.errors(form).values()) < 1e-4
        assert 1e-4 < max(problem.errors(torch.autocast("cpu")(form)).values()) < 1e-2


@pytest.mark.parametrize("route", ["dense", "skipping", "direct", "vendor"])
@pytest.mark.parametrize("shape", [(7, 301, 45), (3, 99, 64), (531, 5, 48), (531, 30, 17)])
def test_gradients_in_bfloat16_are_rounded_once(shape, route, monkeypatch):
    rows, labels, d = shape
    # Else the vendor would decline many labels in bfloat16, and two routes would be compared.
    monkeypatch.setitem(cpu_vendor._FIGURES, "most labels, for the vendor's products", labels)
    layer = [torch.randn(x).bfloat16() / 4 for x in ((rows, d), (labels, d), (labels,))]
    targets = torch.rand(rows, labels) < 0.1

    def gradients(dtype):
        hidden, weight, bias = leaves = [x.to(dtype).requires_grad_() for x in layer]
        with routing.forcing(route):
            loss = fastmlr.linear_loss(hidden, weight, targets, bias=bias)
        return dict(enumerate(x.bfloat16() for x in torch.autograd.grad(loss, leaves)))

    assert_same_bits(gradients(torch.float32), gradients(torch.bfloat16))


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(("k", "d"), [(2, 215), (20, 128), (20, 300)])  # in place, and in slabs
def test_a_gather_in_bfloat16_is_rounded_once(k, d, instruction_set, monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", instruction_set)
    graph = fastmlr.LabelGraph(torch.randint(150, (150, k)), torch.randint(-4, 5, (150, k)) / 4)
    h, residual = torch.randint(-200, 200, (2, 150, d)).bfloat16()  # so that every sum is exact
    sums = graph.to_dense() @ h.float()
    with routing.forcing("gather"):
        layer = fastmlr.propagate(graph, h, negative_slope=0.5, residual=residual)
        assert torch.equal(layer, (torch.maximum(sums, sums / 2) + residual).bfloat16())
        assert torch.equal(fastmlr.sasc(graph, h.T.contiguous()), sums.T.bfloat16())


@EACH_ROUTE
def test_it_applies_the_activation_in_both_passes(route):
    case = Case({"n": 70, "k": 30, "d": 35}, options=("leaky", "residual"))
    problem = OPS["propagate"](case, dtype=torch.bfloat16)
    with routing.forcing(route):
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


@pytest.mark.parametrize(
    ("op", "shape", "by_vendor"),
    [
        ("linear_loss", {"batch": 1024, "n": 80, "d": 128}, True),
        ("linear_loss", {"batch": 1024, "n": 513, "d": 128}, False),
        ("linear_loss", {"batch": 128, "n": 256, "d": 256}, False),
        ("sasc", {"batch": 128, "n": 256, "k": 64}, False),
    ],
)
def test_without_amx_the_vendor_has_only_large_batches_of_few_labels(
    op, shape, by_vendor, monkeypatch
):
    monkeypatch.setattr(bfloat16, "UNIT", "AVX-512 BF16")
    problem = OPS[op](Case(shape))
    form = torch.autocast("cpu")(problem.ours("auto"))
    assert (torch.bfloat16 in products_of(lambda: form(**problem.inputs))) == by_vendor
    assert max(problem.errors(form).values()) < 1e-2


@EACH_ROUTE
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_reaches_only_the_labels_with_an_edge_to_it(bad, route):
    graph = fastmlr.LabelGraph(torch.arange(20)[:, None], torch.ones(20, 1)).frozen()
    h = torch.ones(20, 16, dtype=torch.bfloat16)
    h[7, 3] = bad
    with routing.forcing(route):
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
