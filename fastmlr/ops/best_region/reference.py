import math

import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import precise, result_dtype


def best_region(
    regions: Tensor, labels: Tensor, *, temperature: float | None = None
) -> tuple[Tensor, Tensor]:
    """The maximum over r of s_rc − T log mean_c exp(s_rc / T), as `fastmlr.best_region` defines it.

    Args:
        regions: [batch, r, d].
        labels: [n, d].
        temperature: T, or None for the maximum of s_rc = regions_r · labels_c itself.

    Returns:
        Scores and indices, [batch, n].

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.best_region(torch.tensor([[[5.0, 1.0], [0.0, 3.0]]]), torch.eye(2))
        (tensor([[5., 3.]]), tensor([[0, 1]]))
    """
    dtype = torch.promote_types(result_dtype(regions), labels.dtype)
    if torch.compiler.is_exporting():  # many of ONNX's runtimes have no float64
        regions, labels = regions.to(dtype), labels.to(dtype)
    else:
        regions, labels = precise(regions), precise(labels)
    scores = region_scores(regions, labels, temperature).to(dtype)
    indices = scores.argmax(dim=1)
    return scores.gather(1, indices[:, None])[:, 0], indices


def region_scores(regions: Tensor, labels: Tensor, temperature: float | None) -> Tensor:
    """The whole table, [batch, r, n], in the precision of the inputs."""
    if temperature is None:
        return regions @ labels.T
    scores = regions @ (labels - labels[:1]).T  # what all labels share cancels, so take it out
    level = (scores / temperature).logsumexp(dim=-1, keepdim=True) - math.log(labels.shape[0])
    return scores - temperature * level
