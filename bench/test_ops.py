"""The ops against plain PyTorch and other libraries. A miss is recorded, and then fails."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from measuring import CPU, extra_megabytes, on_this_processor
from op_tables import meets_target, under_floor

from fastmlr.testing._measure import measure
from fastmlr.testing._ops import OPS

ROWS = [(name, case) for name, op in OPS.items() for case in op.benchmarks]


@pytest.mark.parametrize(("op", "case"), ROWS, ids=[f"{op} {case}" for op, case in ROWS])
def test_target(op, case, benchmark, record):
    measured = measure(OPS[op], case, CPU, torch.float32, compiled=True, seconds=3)
    problem = OPS[op](case)
    ours = partial(problem.step, problem.ours("auto"))
    best = partial(problem.step, problem.rivals()[measured.best_torch.removesuffix(", compiled")])
    row = measured.record()
    row |= {"megabytes": extra_megabytes(ours), "torch_megabytes": extra_megabytes(best)}
    benchmark.extra_info = row
    benchmark.pedantic(ours, rounds=5)
    record(on_this_processor("ops"), [row])
    assert not measured.not_timed
    assert meets_target(row), f"{row['speed_up']:.2f}×"


def against_eager(op, case, seconds):
    """No row where every rival is wrong, as the plain priors are for a label with no neighbour."""
    measured = measure(OPS[op], case, CPU, torch.float32, seconds=seconds)
    if measured.best_torch is None:
        return []
    best = measured.torch_forms[measured.best_torch]
    return [{"op": op, "case": str(case), "ours": measured.ours.median, "torch": best.median}]


@pytest.mark.parametrize("op", OPS)
def test_the_floor_holds_as_n_grows(op, record):
    usual, rows = OPS[op].usual, []
    for factor in (1, 3, 10):
        case = replace(usual, shape=usual.shape | {"n": factor * usual.shape["n"]})
        rows += [row | {"factor": factor} for row in against_eager(op, case, 0.5)]
    record("growth", rows)
    assert not list(filter(under_floor, rows))


@pytest.mark.parametrize("op", OPS)
def test_the_floor_holds_over_a_grid_of_shapes(op, record):
    rows = [row for case in OPS[op].grid_cases() for row in against_eager(op, case, 0.2)]
    record("shapes", rows)
    assert not list(filter(under_floor, rows))
