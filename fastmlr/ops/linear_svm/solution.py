"""How closely `linear_svm` solves its problem, and what it returns."""

from typing import NamedTuple

from scipy import sparse
from torch import Tensor


class Effort(NamedTuple):
    rounds: tuple[int, int]  # the kernel's most passes over all rows: at first, and to carry on
    revisits: int  # after each of those, its most passes over the rows that still move
    tolerance: float  # a row whose margin is off by less is left alone
    least: float  # smaller weights are dropped,
    most: int = 2**31 - 1  # and so are all but this many of a label's largest


class Solution(NamedTuple):
    biases: Tensor  # float32 [stages, labels], with the −1 of the margin
    weights: list[sparse.csr_array]  # float32 [features, labels], for each stage
