"""The kernels under ThreadSanitizer, and under AddressSanitizer with UBSan."""

import os
import subprocess
from itertools import pairwise

import pytest
import torch
from cuda_kernels.branches import BRANCHES, NAMED
from cuda_kernels.building import CSRC, build_driver

DTYPES = torch.float32, torch.float16, torch.bfloat16  # as csrc/common/matrix.h numbers them
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1 symbolize=0",
    "ASAN_OPTIONS": "detect_leaks=0 detect_stack_use_after_return=0 symbolize=0",
}
# A case that needs the barriers of each file.
NEEDED_BY = {
    "block.cuh": "smacof_stress: narrow, split",
    "load.cuh": "smacof_stress: narrow, split",
    "product.cuh": "smacof_stress: small tiles, near pairs",
    "stress.cu": "smacof_stress: small tiles, near pairs",
    "stress_narrow.cuh": "smacof_stress: narrow, whole strips",
    "stress_wide.cuh": "smacof_stress: small tiles, near pairs",
}


def barriers():
    """All but the one after a fence: it orders two blocks, which the emulator runs in turn."""
    for path in sorted((CSRC / "cuda").rglob("*.cu*")):
        for number, (before, line) in enumerate(pairwise(path.read_text().splitlines()), 2):
            if "__syncthreads();" in line and "__threadfence" not in before:
                yield path.name, number


@pytest.fixture(scope="module")
def thread_build(emulator_objects, tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("thread"), emulator_objects, "thread")


@pytest.fixture(scope="module")
def address_build(emulator_objects, tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("address"), emulator_objects, "address,undefined")


def drive(build, branch, *skipped_barrier, gradient=True):
    """The exit status, and the sanitizer's report."""
    dtype = DTYPES.index(branch.dtype)
    switches = int(gradient), int("weighted" in branch.case.options)
    arguments = branch.op, *branch.case.shape.values(), dtype, branch.processors, *switches
    done = subprocess.run(
        [build.path, *map(str, arguments + skipped_barrier)],
        env=OPTIONS | os.environ,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_no_race(branch, thread_build):
    assert drive(thread_build, branch) == (0, "")


def test_no_race_between_tiles_without_a_gradient(thread_build):
    branch = NAMED["smacof_stress: small tiles, near pairs"]
    assert drive(thread_build, branch, gradient=False) == (0, "")


@pytest.mark.parametrize(("name", "line"), list(barriers()))
def test_a_removed_barrier_is_a_race(name, line, thread_build):
    status, report = drive(thread_build, NAMED[NEEDED_BY[name]], f"/{name}", line)
    assert status != 0
    assert "ThreadSanitizer: data race" in report


@pytest.mark.parametrize("gradient", [True, False])
@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_no_stray_access(branch, gradient, address_build):
    assert drive(address_build, branch, gradient=gradient) == (0, "")


def test_a_removed_bound_is_a_stray_access(address_build, tmp_path):
    bound = "P::row(r) < rows && P::column(c) < columns"
    faulty = address_build.with_fault(tmp_path, "dcca.cu", bound, bound.replace("<", "<=", 1))
    status, report = drive(faulty, NAMED["dcca_penalty: small tiles, tall"])
    assert status != 0
    assert "AddressSanitizer: heap-buffer-overflow" in report
