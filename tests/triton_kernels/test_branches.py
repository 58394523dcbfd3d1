"""What the shared op tests do not reach: every launch branch, and the limits of a GPU."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_same_bits, each
from triton_kernels.branches import BRANCHES

from fastmlr import topk_prior
from fastmlr.ops._runtime import scan as _scan
from fastmlr.testing._ops import OPS


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_against_float64(name, device):
    op, case, dtype = BRANCHES[name]
    assert_accurate(OPS[op](case, device, dtype), "triton")


@pytest.mark.large
@pytest.mark.parametrize(("op", "case"), each("gpu_only"), ids=str)
def test_sizes_that_need_a_gpu(op, case, device):
    assert_accurate(OPS[op](case, device), "triton")


@pytest.mark.parametrize(("rows", "n", "k"), [(3000, 13_000, 100), (17_000, 17_000, 32)])
def test_a_scan_ends_with_a_wave_that_is_mostly_full(rows, n, k):
    row_blocks, splits = _scan.plan_scan(torch.empty(rows, 1), n, k).grid
    programs = row_blocks * splits
    assert programs / (132 * -(-programs // 132)) > 2 / 3
    assert programs <= 132 or row_blocks > 132  # more splits only add to the selection


def test_a_similarity_whose_last_row_lies_past_element_2_to_the_31(device):
    storage = torch.empty(2**31 + 3, dtype=torch.float16, device=device)
    similarity = storage.as_strided((3, 3), (2**30, 1)).copy_(torch.rand(3, 3))
    graphs = [
        topk_prior(x, 3, metric="precomputed", backend="triton")
        for x in (similarity, similarity.contiguous())
    ]
    assert_same_bits(*(graph.to_dense() for graph in graphs))
