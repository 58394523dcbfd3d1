"""Helpers shared by the tests."""

import subprocess
import sys

import pytest
import torch

from fastmlr.validation import OPS
from fastmlr.validation.problem import Case, relative_error

DIFFERENTIABLE = [op for op in OPS if op != "nearest"]
_SMALL = {
    "topk_prior": Case({"n": 21, "d": 18, "k": 6}, options=("softmax", "backward")),
    "propagate": Case({"n": 21, "k": 4, "d": 35}, options=("leaky", "residual", "edges")),
    "sasc": Case({"batch": 19, "n": 21, "k": 4}, options=("edges",)),
    "smacof_stress": Case({"batch": 2, "n": 21, "m": 18}, options=("weighted",)),
    "dcca_penalty": Case({"batch": 2, "n": 21, "m": 18}),
    "nearest": Case({"queries": 17, "n": 21, "d": 18, "k": 6}),
}


def small_problem(op, device="cpu", dtype=torch.float32, seed=0):
    """A case that uses every input and gradient that the op has."""
    return OPS[op](_SMALL[op], device, dtype, seed)


def output_of(value):
    """The floating-point result of a problem's form."""
    return value if isinstance(value, torch.Tensor) else value[0]


def assert_near(result, truth, tolerance=1e-4):
    truth = torch.as_tensor(truth, dtype=torch.float64, device=result.device)
    assert relative_error(result, truth) <= tolerance, f"{result}\nis not\n{truth}"


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True, check_stride=False)


def run_python(code, **options):
    """What `code` prints in a new process."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cli(*arguments):
    """The exit status of the `fastmlr` command, run in this process."""
    from fastmlr.cli import main

    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code
