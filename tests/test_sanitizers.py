"""The op tests on a build with AddressSanitizer and UBSan.

Its 16-lane kernels are made of AVX2 instructions, so they also run where AVX-512 is missing.
"""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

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
WRITE_PAST_THE_END = """
from fastmlr.ops.smacof_stress import cpu
torch.empty = lambda *n, dtype, device: torch.zeros(n if dtype == torch.uint8 else 16, dtype=dtype)
cpu.smacof_stress(torch.ones(40, 8), torch.ones(40, 40), None, True)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python code on the sanitized kernels."""
    build = tmp_path_factory.mktemp("sanitized")
    output_of(
        "cmake", "-S", ROOT, "-B", build, "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_CXX_FLAGS=-Og",
        "-DFASTMLR_SANITIZE=ON", "-DFASTMLR_EMULATE_AVX512=ON", "-DFASTMLR_CUDA=OFF",
        f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    )  # fmt: skip
    output_of("cmake", "--build", build)
    runtimes = [output_of("g++", f"-print-file-name={x}") for x in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "PASSIVE",
    }

    def run(code, *arguments):
        command = sys.executable, "-c", LOAD + code, next(build.rglob("_cpu*.so")), *arguments
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_the_op_tests_pass(sanitized):
    options = "-qxs", "-m", "not large", "--backends=cpu", "-p", "no:cacheprovider"
    done = sanitized(RUN_TESTS, "tests/ops", *options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def test_a_write_past_an_output_is_caught(sanitized):
    assert "heap-buffer-overflow" in sanitized(WRITE_PAST_THE_END).stderr
