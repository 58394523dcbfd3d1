"""The shared op tests and this folder's, through Triton's interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

from fastmlr.testing._ops import OPS

HERE = Path(__file__).parent


def run(*arguments):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return done.stdout


def test_the_kernels_pass_in_the_interpreter():
    options = "--backends=triton", "-m", "not large", "-k", "triton", "-p", "no:cacheprovider"
    report = run("pytest", "ops", HERE.name, "-v", "--tb=short", *options)
    for name in ("test_accuracy", "test_branches", "test_packed_prior", "test_planted_faults"):
        assert f"{name}.py::" in report


def test_check_uses_the_interpreter_and_says_so():
    options = "--backend", "triton", "--device", "cpu", "sasc"
    report = run("fastmlr", "check", *options)
    assert "in Triton's interpreter" in report
    ways = 1 + len(OPS["sasc"].routes["triton"])  # as `auto` chooses, and by each route
    count = ways * (len(OPS["sasc"].checks) + 2)  # one case for each half type
    assert f"{count} of {count} checks passed" in report
