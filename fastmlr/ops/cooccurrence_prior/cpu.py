import torch
from torch import Tensor

from fastmlr.ops._runtime.cpu import module
from fastmlr.ops.cooccurrence_prior.reference import positives

_READ_IN_PLACE = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def cooccurrence_prior(Y: Tensor, k: int, s: float, tau: float | None) -> tuple[Tensor, Tensor]:
    labels: tuple[Tensor | None, ...]
    if Y.is_cpu and Y.layout == torch.strided and Y.dtype in _READ_IN_PLACE:
        labels = Y, None, None
    else:
        labels = None, *positives(Y).cpu()
    values, indices = module.cooccurrence_prior(*labels, *Y.shape, k, s, tau)
    return values.to(Y.device), indices.to(Y.device)
