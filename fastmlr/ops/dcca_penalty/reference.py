import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import precise, result_dtype


def dcca_penalty(p: Tensor, e: Tensor, *, alpha: float = 0.5) -> Tensor:
    """‖P − E‖² + α (‖PᵀP − I‖² + ‖EᵀE − I‖²), as `fastmlr.dcca_penalty` defines it.

    Args:
        p: [n, m] or [batch, n, m].
        e: Like `p`.
        alpha: α.

    Returns:
        A scalar, or [batch].

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.dcca_penalty(2 * torch.eye(2), torch.eye(2))
        tensor(11.)
    """
    dtype = torch.promote_types(result_dtype(p), e.dtype)
    p, e = precise(p), precise(e)
    identity = torch.eye(p.shape[-1], dtype=p.dtype, device=p.device)
    whitening = _square_norm(p.mT @ p - identity) + _square_norm(e.mT @ e - identity)
    return (_square_norm(p - e) + alpha * whitening).to(dtype)


def _square_norm(x: Tensor) -> Tensor:
    return x.square().sum(dim=(-2, -1))
