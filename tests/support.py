"""Helpers shared by the tests."""

import subprocess
import sys

import pytest
import torch

from fastmlr.ops._runtime.cases import relative_error
from fastmlr.testing._ops import OPS

DIFFERENTIABLE = [op for op in OPS if OPS[op].differentiable]
IN_STEP = [op for op in OPS if OPS[op].in_step]


def each(table):
    """(op, entry) for every entry of one of the tables in the ops' cases.py."""
    return [(op, entry) for op in OPS for entry in getattr(OPS[op], table)]


def small_problem(op, device="cpu", dtype=torch.float32, seed=0):
    """A case that uses every input and gradient that the op has."""
    return OPS[op](OPS[op].small, device, dtype, seed)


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
