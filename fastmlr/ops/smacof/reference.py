import numpy as np
import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import distances, precise, result_dtype


@torch.no_grad()
def smacof(
    dissimilarity: Tensor,
    *,
    n_components: int = 2,
    weights: Tensor | None = None,
    init: Tensor | None = None,
    max_iter: int = 300,
    eps: float = 1e-6,
    seed: int = 0,
) -> tuple[Tensor, float, int]:
    """Z ← V⁺B(Z)Z until the stress falls by less than eps · Σ_{i<j} w_ij d_ij².

    Args:
        dissimilarity: [n, n].
        n_components: The width of the points.
        weights: [n, n].
        init: The starting points, [n, n_components].
        max_iter: The most iterations.
        eps: Of the stopping rule.
        seed: Draws the start where `init` is None.

    Returns:
        The points, their stress and the iterations, as `fastmlr.smacof` defines them.

    Example:
        >>> import torch, fastmlr
        >>> points, stress, iterations = fastmlr.reference.smacof(torch.full((2, 2), 3.0))
        >>> round(torch.pdist(points).item(), 4)
        3.0
    """
    w = torch.ones_like(dissimilarity) if weights is None else weights
    w = precise(w).clone().fill_diagonal_(0)
    delta = precise(dissimilarity).masked_fill(w == 0, 0)
    if init is None:
        init = torch.from_numpy(np.random.RandomState(seed).uniform(size=(len(w), n_components)))
    z = init.to(w.dtype).to(w.device)
    # V has an eigenvalue of 0. With few points, pinv's own cut-off is within rounding of it.
    cut_off = 16 * len(w) * torch.finfo(w.dtype).eps
    v_inverse = torch.linalg.pinv(_laplacian(w), rtol=cut_off, hermitian=True)
    d = distances(z, z)
    stresses: list[float] = []
    while len(stresses) < max_iter:
        z = v_inverse @ (_laplacian((w * delta / d).masked_fill(d == 0, 0)) @ z)
        d = distances(z, z)
        stresses.append(float((w * (d - delta).square()).sum() / 2))
        spread = float((w * d.square()).sum() / 2)
        if len(stresses) > 1 and (spread == 0 or (stresses[-2] - stresses[-1]) / spread < eps):
            break
    return z.to(result_dtype(dissimilarity)), stresses[-1], len(stresses)


def _laplacian(ordered_pairs: Tensor) -> Tensor:
    pairs = ordered_pairs + ordered_pairs.T
    return pairs.sum(dim=1).diag() - pairs
