import torch
from scipy import sparse
from torch import Tensor


def hamming_radii(sets: sparse.csr_array, k: int) -> Tensor:
    """Each row's Hamming distance to its k-th nearest other row."""
    members = torch.from_numpy(sets.toarray() != 0).double()
    differences = members @ (1 - members).T + (1 - members) @ members.T  # whole numbers, so exact
    return differences.fill_diagonal_(torch.inf).kthvalue(k, dim=1).values.int()
