"""Builds the CPU kernels with other settings, and runs code on that build."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[1]
LOAD = """
import importlib.util, sys, torch
spec = importlib.util.spec_from_file_location("fastmlr._cpu", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
"""
RUN_TESTS = """
import pytest
from fastmlr.ops._runtime import cpu
assert cpu.module.__file__ == sys.argv[1]
sys.exit(pytest.main(sys.argv[2:]))
"""


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Build:
    def __init__(self, folder, *settings, **variables):
        output_of(
            "cmake", "-S", ROOT, "-B", folder, "-DFASTMLR_CUDA=OFF", *settings,
            f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        )  # fmt: skip
        output_of("cmake", "--build", folder, "--parallel", 2)
        (self.module,) = folder.rglob("_cpu*.so")
        self.variables = variables | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}

    def run(self, code, *arguments):
        command = sys.executable, "-c", LOAD + code, self.module, *arguments
        variables = os.environ | self.variables
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)

    def assert_that_the_op_tests_pass(self):
        options = "-qxs", "-m", "not large", "--backends=cpu", "-p", "no:cacheprovider"
        done = self.run(RUN_TESTS, "tests/ops", *options)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
