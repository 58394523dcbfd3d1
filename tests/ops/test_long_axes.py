"""Each axis of each op is long in a case that we pass, and that a kernel cut short fails."""

import numpy as np
import pytest
import torch
from scipy import sparse

import fastmlr
from fastmlr.ops.update_rows.update import Update
from fastmlr.testing._ops import OPS

pytestmark = pytest.mark.large
NOT_AXES = {"iterations"}
LONG_CASES = [(op, case) for op in OPS for case in OPS[op].long_cases()]


def cut(x, size, limit):
    """`x` as a kernel sees it that reads only the first `limit` along each axis of that size."""
    if isinstance(x, fastmlr.LabelGraph):
        return x.with_values(cut(x.values, len(x.values) if x.values.ndim == 1 else size, limit))
    if isinstance(x, fastmlr.LabelIndices):
        return fastmlr.LabelIndices(cut(x.indices + 1, size, limit) - 1)
    if isinstance(x, list) and isinstance(x[0], Update):
        kept = 1 if x[0].rows is None else (x[0].rows < max(limit, len(x[0].rows)))[:, None]
        return [x[0]._replace(gradient=kept * cut(x[0].gradient, size, limit))]
    if sparse.issparse(x):
        return sparse.csr_array(np.asarray(cut(torch.tensor(x.toarray()), size, limit)))
    if not torch.is_tensor(x):
        return x
    x = x.to_dense()
    for axis in (axis for axis, length in enumerate(x.shape) if size <= length <= size + 2):
        x = x.index_fill(axis, torch.arange(limit, x.shape[axis], device=x.device), 0)
    return x


def stopping_short(function, axis, size, limit):
    def shorten(x):
        is_count = axis in ("k", "negatives") and type(x) is int
        return min(x, limit) if is_count else cut(x, size, limit)

    def faulty(*arguments, **options):
        return function(*map(shorten, arguments), **{x: shorten(options[x]) for x in options})

    return faulty


@pytest.mark.parametrize("op", OPS)
def test_every_axis_is_long_somewhere(op):
    axes = {axis for case in OPS[op].checks for axis in case.shape} - NOT_AXES
    long = {axis for case in OPS[op].long_cases() for axis, x in case.shape.items() if x > 4096}
    assert axes <= long


@pytest.mark.parametrize(("op", "case"), LONG_CASES, ids=str)
def test_our_kernel_passes_and_one_that_stops_short_fails(op, case, device):
    problem = OPS[op](case, device)
    assert max(problem.errors(problem.ours("auto")).values()) <= problem.tolerance()
    long = {axis: size for axis, size in case.shape.items() if size > 4096}
    axis = next(reversed(long))  # any before it is long only to make room for it
    limit = 65_536 if long[axis] > 65_536 else 4096
    faulty = problem.form(stopping_short(problem.function, axis, long[axis], limit))
    assert max(problem.errors(faulty).values()) > problem.tolerance()
