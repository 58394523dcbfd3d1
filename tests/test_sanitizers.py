"""The op tests on a build with AddressSanitizer and UBSan.

Its 16-lane kernels are made of AVX2 instructions, so they also run where AVX-512 is missing.
"""

import sys

import pytest
from other_builds import Build, output_of

WRITE_PAST_THE_END = """
from fastmlr.ops.smacof_stress import cpu
torch.empty = lambda *n, dtype, device: torch.zeros(n if dtype == torch.uint8 else 16, dtype=dtype)
torch.empty_like = lambda like: torch.zeros(16)
cpu.smacof_stress(torch.ones(40, 8), torch.ones(40, 40), None, True)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    runtimes = [output_of("g++", f"-print-file-name={x}") for x in ("libasan.so", "libstdc++.so")]
    return Build(
        tmp_path_factory.mktemp("sanitized"),
        "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_CXX_FLAGS=-Og",
        "-DFASTMLR_SANITIZE=ON", "-DFASTMLR_EMULATE_AVX512=ON",
        LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
    )  # fmt: skip


def test_the_op_tests_pass(sanitized):
    sanitized.assert_that_the_op_tests_pass()


def test_a_write_past_an_output_is_caught(sanitized):
    assert "heap-buffer-overflow" in sanitized.run(WRITE_PAST_THE_END).stderr
