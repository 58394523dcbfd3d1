"""The interpreter's checks can fail."""

import pytest
from ops.test_accuracy import assert_accurate
from triton.runtime.errors import InterpreterError
from triton_kernels.branches import with_fault

from fastmlr.kernels import selection
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.topk_prior import triton as _prior
from fastmlr.testing._ops import OPS

PRIOR = Case({"n": 9, "d": 9, "k": 4})


def test_swapped_arguments_give_a_mismatch(monkeypatch, tmp_path):
    faulty = with_fault(_prior, "(n, 1)", "(1, n)", tmp_path)
    monkeypatch.setattr(_prior, "topk_prior", faulty.topk_prior)
    with pytest.raises(AssertionError, match="neighbours"):
        assert_accurate(OPS["topk_prior"](PRIOR), "triton")


def test_a_missing_barrier_is_a_race(monkeypatch, tmp_path):
    faulty = with_fault(selection, "tl.debug_barrier()\n    return kept", "return kept", tmp_path)
    monkeypatch.setattr(selection, "keep", faulty.keep)
    with pytest.raises(InterpreterError, match="a race between threads"):
        assert_accurate(OPS["topk_prior"](PRIOR), "triton")
