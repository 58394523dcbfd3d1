import torch
from torch import Tensor

from fastmlr.ops._runtime.cpu import launch
from fastmlr.ops._runtime.native import address


def hamming_radii(bits: Tensor, k: int) -> Tensor:
    """For contiguous int64 `bits` [words, n], each column's distance to its k-th nearest other."""
    out = bits.new_empty(bits.shape[1], dtype=torch.int32)
    launch("radii", *bits.shape, k, address(bits), address(out))
    return out
