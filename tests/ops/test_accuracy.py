"""Values and gradients against float64: the cases of `fastmlr check`, and random ones."""

import random

import pytest
import torch

from fastmlr.validation import OPS
from fastmlr.validation.problem import HARD_DATA, Case, tolerance

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# On both sides of the vector and tile sizes.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 49, 63, 64, 65, 97, 129]


def assert_accurate(problem, backend):
    errors = problem.errors(problem.ours(backend))
    assert max(errors.values()) <= tolerance(problem.dtype), f"{problem.case}: {errors}"


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in OPS for case in OPS[op].checks], ids=str
)
def test_check_cases(op, case, backend, device):
    assert_accurate(OPS[op](case, device), backend)


def random_case(op, draw):
    def some(*options):
        return tuple(option for option in options if draw.random() < 0.5)

    n, width = draw.choice(SIZES), draw.choice(SIZES)
    k, batch = draw.randint(1, n), draw.choice([{}, {"batch": draw.randint(1, 3)}])
    data = draw.choice(["random", *HARD_DATA])
    return {
        # With one column, or one neighbour, the prior's true gradient is only rounding error.
        "topk_prior": Case(
            {"n": n + 8, "d": width + 4, "k": k + 7},
            options=some("softmax", "precomputed", "backward"),
        ),
        "propagate": Case(
            batch | {"n": n, "k": k, "d": width}, options=some("leaky", "residual", "edges")
        ),
        "sasc": Case({"batch": width, "n": n, "k": k}, options=some("edges")),
        "smacof_stress": Case(batch | {"n": n, "m": width}, data, some("weighted", "shared")),
        "dcca_penalty": Case(batch | {"n": n, "m": width}, data),
        "nearest": Case(
            {"queries": draw.choice(SIZES), "n": n, "d": width + 1, "k": k}, data, some("cosine")
        ),
    }[op]


def scattered(x, draw):
    """The same values under other strides and another alignment."""
    values, way = x.detach(), draw.choice(["plain", "transposed", "stepped", "inset"])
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
    problem = OPS[op](random_case(op, draw), device, DTYPES[seed % 3], seed)
    problem.inputs = {name: scattered(x, draw) for name, x in problem.inputs.items()}
    before = {name: x.detach().clone() for name, x in problem.inputs.items()}
    assert_accurate(problem, backend)
    assert all(torch.equal(problem.inputs[name], x) for name, x in before.items())


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("topk_prior", Case({"n": 1100, "d": 40, "k": 33}, options=("softmax", "backward"))),
        ("topk_prior", Case({"n": 1100, "d": 1, "k": 600}, options=("precomputed", "backward"))),
        ("propagate", Case({"n": 3000, "k": 20, "d": 5}, "hubs", ("leaky", "edges"))),
        ("propagate", Case({"n": 600, "k": 590, "d": 8}, options=("edges",))),
        ("propagate", Case({"n": 900, "k": 300, "d": 48}, options=("leaky", "residual"))),
        (
            "propagate",
            Case({"batch": 2, "n": 300, "k": 3, "d": 304}, options=("leaky", "residual")),
        ),
        ("propagate", Case({"n": 4200, "k": 5, "d": 70}, options=("leaky",))),
        ("propagate", Case({"n": 200, "k": 150, "d": 600}, options=("leaky", "edges"))),
        ("smacof_stress", Case({"n": 700, "m": 2}, "clusters", ("weighted",))),
        ("smacof_stress", Case({"n": 2070, "m": 3})),
        ("smacof_stress", Case({"batch": 7, "n": 130, "m": 1}, options=("weighted",))),
        ("smacof_stress", Case({"n": 600, "m": 20}, "clusters")),
        ("smacof_stress", Case({"batch": 7, "n": 130, "m": 20})),
        ("dcca_penalty", Case({"n": 200, "m": 983})),
        ("dcca_penalty", Case({"n": 100_000, "m": 6}, "offset")),
        ("dcca_penalty", Case({"n": 6, "m": 1500})),
        ("dcca_penalty", Case({"n": 530, "m": 520})),
        ("dcca_penalty", Case({"batch": 7, "n": 130, "m": 40})),
        ("nearest", Case({"queries": 300, "n": 3000, "d": 16, "k": 300}, "clusters")),
        ("nearest", Case({"queries": 9, "n": 50, "d": 20_000, "k": 5}, "clusters")),
    ],
    ids=str,
)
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
