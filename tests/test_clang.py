"""The op tests on an optimised build by Clang, which is the compiler of every Mac."""

import shutil

import pytest
from other_builds import Build


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not on PATH")
def test_the_op_tests_pass(tmp_path):
    settings = "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_BUILD_TYPE=Release", "-DFASTMLR_WERROR=ON"
    Build(tmp_path, *settings).assert_that_the_op_tests_pass()
