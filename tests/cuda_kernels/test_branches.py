"""Every launch branch against float64: in the emulator, or on a GPU with --device=cuda."""

import pytest
import torch
from cuda_kernels.branches import BRANCHES, NAMED, plan_for
from support import assert_near, assert_same_bits

from fastmlr import dcca_penalty, reference, smacof_stress
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, tolerance
from fastmlr.testing._ops import OPS

PRODUCTS = [
    "smacof_stress: small tiles, far pairs",
    "smacof_stress: large tiles, split",
    "dcca_penalty: small tiles, tall",
    "dcca_penalty: large tiles, tall",
]


@pytest.fixture
def matmul():
    """torch's settings, put back afterwards."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


def worst_error(problem):
    return max(problem.errors(problem.ours("cuda")).values())


@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_value_and_gradient(branch, gpu, monkeypatch):
    assert worst_error(branch.problem(monkeypatch, gpu)) <= tolerance(branch.dtype)


@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_the_value_alone_has_the_same_bits(branch, gpu, monkeypatch):
    problem = branch.problem(monkeypatch, gpu)
    with torch.no_grad():
        alone = problem.ours("cuda")(**problem.inputs)
    assert torch.equal(alone, problem.ours("cuda")(**problem.inputs))


@pytest.mark.parametrize("name", PRODUCTS)
def test_tf32_only_where_torch_allows_it(name, gpu, matmul, monkeypatch):
    problem = NAMED[name].problem(monkeypatch, gpu)
    assert worst_error(problem) < 2e-6
    matmul.fp32_precision = "tf32"
    assert 2e-5 < worst_error(problem) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("smacof_stress", Case({"batch": 2, "n": 40, "m": 9}, "clusters", ("weighted",))),
        *(("dcca_penalty", Case({"batch": 2, "n": n, "m": 20})) for n in (9, 40)),
    ],
    ids=str,
)
def test_the_vendors_route_in_parts_and_half_types(op, case, dtype, gpu, monkeypatch):
    monkeypatch.setattr("fastmlr.ops.smacof_stress.cuda._PRODUCT_BYTES", 10_000)
    monkeypatch.setattr("fastmlr.ops.dcca_penalty.cuda._LONGEST_SUM", 1)
    with routing.forcing("vendor"):
        assert worst_error(OPS[op](case, gpu, dtype)) <= tolerance(dtype)


@pytest.mark.parametrize("data", ["random", "offset", "optimum"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_plane_holds_points_of_a_half_type(data, dtype, gpu):
    problem = OPS["smacof_stress"](Case({"n": 40, "m": 70}, data), gpu, dtype)
    assert worst_error(problem) <= tolerance(dtype)


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_points_far_outside_the_range_of_float16(unit, gpu):
    problem = OPS["smacof_stress"](Case({"n": 40, "m": 9}), gpu)
    problem.inputs = {
        name: (unit * x.detach()).requires_grad_(x.requires_grad)
        for name, x in problem.inputs.items()
    }
    assert worst_error(problem) < 2e-6


@pytest.mark.parametrize("processors", [1, 132])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("unit", [1e-25, 1, 1e5])
def test_dcca_tiles_of_very_different_sizes(unit, dtype, processors, gpu, monkeypatch):
    """Each row and each column is held to the tolerance, so that no large tile hides a small."""
    plan_for(processors, monkeypatch)
    down, across = (10.0 ** (torch.arange(size, device=gpu) // 32 % 3 - 1) for size in (100, 70))
    p = (unit * torch.randn(100, 70, device=gpu) * down[:, None] * across).to(dtype)
    ours, exact = p.clone().requires_grad_(), p.double().requires_grad_()
    dcca_penalty(ours, p, backend="cuda").backward()
    reference.dcca_penalty(exact, p.double()).backward()
    for axis in (0, 1):
        errors = (ours.grad - exact.grad).norm(dim=axis) / exact.grad.norm(dim=axis)
        assert errors.max() <= tolerance(dtype)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_nan_of_all_ones_survives_rounding_to_a_plane(precision, gpu, matmul):
    matmul.fp32_precision = precision
    p = torch.randn(9, 5, device=gpu)
    p.view(torch.int32)[3, 2] = 0x7FFFFFFF
    dcca_penalty(p.requires_grad_(), torch.zeros_like(p), backend="cuda").backward()
    assert p.grad.isnan().all()


@pytest.mark.parametrize("side", ["p", "e"])
def test_large_tiles_with_a_gradient_for_one_side(side, gpu, monkeypatch):
    problem = NAMED["dcca_penalty: large tiles, wide"].problem(monkeypatch, gpu)
    problem.inputs[side].requires_grad_(False)
    assert worst_error(problem) <= tolerance(problem.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., :70, :70], lambda x: x[..., 1:71, 1:71], lambda x: x.mT[..., :70, :70]],
    ids=["aligned", "unaligned", "transposed"],
)
def test_large_tiles_read_any_pair_matrices(view, dtype, gpu, monkeypatch):
    problem = NAMED["smacof_stress: large tiles, half types"].problem(monkeypatch, gpu)
    z = torch.randn(2, 70, 6, device=gpu, requires_grad=True)
    pairs = view(torch.full((2, 2, 72, 72), torch.nan, dtype=dtype, device=gpu)).uniform_()
    problem.inputs = {"z": z, "dissimilarity": pairs[0], "weights": pairs[1]}
    assert worst_error(problem) <= 1e-4


def test_a_few_near_pairs_in_some_tiles(gpu, monkeypatch):
    problem = NAMED["smacof_stress: large tiles, whole strips"].problem(monkeypatch, gpu)
    z = torch.randn_like(problem.inputs["z"])
    z[0, [100, 130, 129]] = z[0, [3, 70, 128]] + 1e-4 * torch.randn_like(z[0, :3])
    problem.inputs["z"] = z.requires_grad_()
    assert worst_error(problem) <= 1e-4


def test_long_sums_of_one_sign_are_not_biased(gpu, monkeypatch):
    plan_for(1, monkeypatch)  # one slice
    p = 1 + torch.rand(8000, 2, device=gpu)
    values = dcca_penalty(p, p, backend="cuda"), reference.dcca_penalty(p, p)
    assert_near(*values, 2e-6)


@pytest.mark.parametrize("op", ["smacof_stress", "dcca_penalty"])
def test_a_batch_past_the_short_axes_of_a_grid(op, device):
    if device.type == "cpu":
        pytest.skip("too many blocks to emulate, and the emulator's grid has only the long axis")
    assert worst_error(OPS[op](Case({"batch": 70_000, "n": 3, "m": 5}), device)) <= 1e-4


@pytest.mark.parametrize("width", [2, 8])
def test_points_past_element_two_to_the_31(width, gpu):
    n, stride = 5, 2**29 + 8
    storage = torch.empty((n - 1) * stride + width, dtype=torch.float16, device=gpu)
    z = storage.as_strided((n, width), (stride, 1)).copy_(torch.randn(n, width))
    pairs = torch.rand(n, n, device=gpu)
    for op, other in (smacof_stress, pairs), (dcca_penalty, z.flip(0)):
        assert_same_bits(op(z, other, backend="cuda"), op(z.contiguous(), other, backend="cuda"))
