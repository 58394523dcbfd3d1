"""Values and gradients against float64: the cases of `fastmlr check`, and random ones."""

import random

import pytest
import torch
from support import each

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import tolerance
from fastmlr.testing._ops import OPS

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_accurate(problem, backend):
    errors = problem.errors(problem.ours(backend))
    assert max(errors.values()) <= tolerance(problem.dtype), f"{problem.case}: {errors}"


@pytest.mark.parametrize(("op", "case"), each("checks"), ids=str)
def test_check_cases(op, case, backend, device):
    assert_accurate(OPS[op](case, device), backend)


@pytest.mark.kernels_only
@pytest.mark.parametrize("op", [op for op in OPS if OPS[op].routes])
def test_each_route(op, backend, device):
    """On all the check cases, or in an interpreter on one."""
    for route in OPS[op].routes.get(backend, ()):
        for case in [OPS[op].small] if routing.interpreting() else OPS[op].checks:
            with routing.forcing(route):
                assert_accurate(OPS[op](case, device), backend)


def scattered(x, draw):
    """The same values under other strides and another alignment."""
    values, way = x.detach(), draw.choice(["plain", "transposed", "stepped", "inset"])
    if not values.is_floating_point() or values.ndim < 2:
        return x
    if way == "transposed":
        values = values.mT.contiguous().mT
    elif way == "stepped":
        values = values.repeat_interleave(2, dim=-1)[..., ::2]
    elif way == "inset":
        values = torch.nn.functional.pad(values, (1, 2, 1, 0), value=torch.nan)[..., 1:, 1:-2]
    return values.requires_grad_(x.requires_grad)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(6, 45))]
)
@pytest.mark.parametrize("op", OPS)
def test_random_shapes_strides_and_dtypes(op, seed, backend, device):
    draw = random.Random(f"{op} {seed}")
    problem = OPS[op](OPS[op].random_case(draw), device, DTYPES[seed % 3], seed)
    problem.inputs = {name: scattered(x, draw) for name, x in problem.inputs.items()}
    before = {name: x.detach().clone() for name, x in problem.inputs.items()}
    assert_accurate(problem, backend)
    assert all(torch.equal(problem.inputs[name], x) for name, x in before.items())


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("op", "case"), each("large"), ids=str)
def test_work_split_into_many_tasks(op, case, threads, backend, device):
    before = torch.get_num_threads()
    problem = OPS[op](case, device)
    ours = problem.ours(backend)

    def threaded(**inputs):
        torch.set_num_threads(threads)
        return ours(**inputs)

    try:
        errors = problem.errors(threaded)
    finally:
        torch.set_num_threads(before)
    assert max(errors.values()) <= 1e-4, errors
