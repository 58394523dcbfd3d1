"""The ops against plain PyTorch and other libraries."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from measuring import CPU, extra_megabytes, milliseconds, ratio
from scipy.spatial.distance import cdist
from sklearn import manifold

import fastmlr
from fastmlr.ops._runtime import cpu
from fastmlr.ops._runtime.cases import Case
from fastmlr.testing._measure import measure
from fastmlr.testing._ops import OPS
from fastmlr.testing._timing import time_interleaved

ROWS = [(name, case) for name, op in OPS.items() for case in op.benchmarks]
USUAL = {
    "topk_prior": {"n": 1000, "d": 512, "k": 32},
    "propagate": {"n": 1000, "k": 32, "d": 256},
    "sasc": {"batch": 128, "n": 1000, "k": 32},
    "smacof_stress": {"n": 200, "m": 64},
    "dcca_penalty": {"n": 200, "m": 983},
    "nearest": {"queries": 300, "n": 13_000, "d": 128, "k": 100},
}
BETWEEN = {
    "topk_prior": {"n": (4, 20, 80, 312, 1000), "d": (8, 512), "k": (2, 20, 80, 312, 1000)},
    "propagate": {"n": (4, 80, 312, 1500), "k": (2, 20, 62, 312), "d": (1, 16, 256, 2048)},
    "sasc": {"batch": (1, 16, 128, 1024), "n": (4, 80, 312, 1500), "k": (2, 20, 62, 312)},
    "smacof_stress": {"n": (2, 20, 200, 700), "m": (1, 2, 5, 64, 983)},
    "dcca_penalty": {"n": (1, 20, 200, 2000), "m": (1, 8, 64, 983)},
    "nearest": {"queries": (1, 9, 300), "n": (10, 500, 13_000), "d": (2, 128), "k": (1, 10, 500)},
}


def on_this_instruction_set(table):
    forced = cpu.instruction_set() != cpu.INSTRUCTION_SETS[0]
    return f"{table}-{cpu.instruction_set()}" if forced else table


@pytest.mark.parametrize(("op", "case"), ROWS, ids=[f"{op} {case}" for op, case in ROWS])
def test_target(op, case, benchmark, record):
    row = measure(OPS[op], case, CPU, torch.float32, compiled=True, seconds=3)
    problem = OPS[op](case)
    ours = partial(problem.step, problem.ours("auto"))
    best = partial(problem.step, problem.rivals()[row.best_torch.removesuffix(", compiled")])
    benchmark.extra_info = row.record()
    benchmark(ours)

    def over_fastest(compiled):
        names = [name for name in row.torch_forms if name.endswith("compiled") == compiled]
        return ratio(min(map(row.speed_up, names)))

    figures = {
        "op": f"`{op}`",
        "case": str(case),
        "ms": milliseconds(row.ours.median),
        "best torch": f"**{ratio(row.speed_up(row.best_torch))}**",
        "target": case.target and f"{case.target}×",
        "eager": over_fastest(compiled=False),
        "compiled": over_fastest(compiled=True),
        "literal": ratio(row.speed_up("literal")),
        "faiss": ratio(row.speed_up("faiss")),
        "roofline": f"{row.roofline_seconds / row.ours.median:.0%}",
        "MB (eager's)": f"{extra_megabytes(ours):.0f} ({extra_megabytes(best):.0f})",
        "_record": row.record(),
    }
    record(on_this_instruction_set("ops"), [figures])


def test_target_smacof(benchmark, record):
    random, iterations = np.random.default_rng(0), 40
    points, start = random.normal(size=(2000, 8)), random.random((2000, 2))
    delta = cdist(points, points)
    options = {"init": start, "max_iter": iterations, "eps": 0}
    ours = partial(fastmlr.smacof, torch.tensor(delta, dtype=torch.float32), **options)
    theirs = partial(manifold.smacof, delta, n_init=1, normalized_stress=False, **options)
    assert ours()[1:] == pytest.approx((theirs()[1], iterations), rel=1e-4)
    timings = time_interleaved({"ours": [ours], "theirs": [theirs]}, CPU, 3)
    benchmark(ours)
    figures = {
        "case": "n=2000, 2 components",
        "ms per iteration": milliseconds(timings["ours"].median / iterations),
        "scikit-learn": ratio(timings["theirs"].median / timings["ours"].median),
        "target": "25×",
    }
    record(on_this_instruction_set("smacof"), [figures])


@pytest.mark.parametrize("op", OPS)
def test_growth(op, record):
    figures = {"op": f"`{op}`", "usual size": str(Case(USUAL[op]))}
    for factor in (1, 3, 10):
        case = Case(USUAL[op] | {"n": factor * USUAL[op]["n"]})
        row = measure(OPS[op], case, CPU, torch.float32, seconds=0.5)
        speed_up = ratio(row.speed_up(row.best_torch))
        figures[f"n × {factor}"] = f"{milliseconds(row.ours.median)} ms ({speed_up})"
    record("growth", [figures])


@pytest.mark.parametrize("op", OPS)
def test_shapes_between(op, record):
    shapes = [
        dict(zip(BETWEEN[op], sizes, strict=True))
        for sizes in itertools.product(*BETWEEN[op].values())
    ]
    cases = [Case(shape) for shape in shapes if shape.get("k", 0) <= shape["n"]]
    rows = [measure(OPS[op], case, CPU, torch.float32, seconds=0.1) for case in cases]
    lags = {row.case: row.ours.median - row.torch_forms[row.best_torch].median for row in rows}
    worst = max(rows, key=lambda row: lags[row.case])
    figures = {
        "op": f"`{op}`",
        "shapes": len(rows),
        "median": ratio(np.median([row.speed_up(row.best_torch) for row in rows])),
        "slower": sum(lag > 0 for lag in lags.values()),
        "by over 50 µs": sum(lag > 50e-6 for lag in lags.values()),
        "worst": f"{worst.case}: {1e6 * lags[worst.case]:+.0f} µs, "
        + ratio(worst.speed_up(worst.best_torch)),
        "_microseconds behind": {case: round(1e6 * lag) for case, lag in lags.items() if lag > 0},
    }
    record("shapes", [figures])
