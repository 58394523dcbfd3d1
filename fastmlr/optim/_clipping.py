from collections.abc import Iterable

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops.update_rows import gradient_norm
from fastmlr.optim._gradients import rows_and_values


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales gradients down so that their Euclidean norm, taken together, is at most `max_norm`.

    It is `torch.nn.utils.clip_grad_norm_` for row-sparse gradients as well as dense ones. A row
    that a gradient names twice counts as the sum of the two. It never waits for a GPU.

    Args:
        parameters: One or several. Those without a gradient are passed over.
        max_norm: At least 0. Infinity only measures.

    Returns:
        The norm before clipping, as a scalar. If it is not finite, the gradients stay as they are.

    Example:
        >>> import torch, fastmlr
        >>> table = torch.nn.Embedding(1000, 4, sparse=True)
        >>> table(torch.tensor([7, 7])).sum().backward()
        >>> fastmlr.optim.clip_grad_norm_(table.parameters(), 1.0)
        tensor(4.)
        >>> table.weight.grad.to_dense()[7]
        tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """
    if torch.compiler.is_compiling():  # it cannot trace sparse tensors
        return torch.compiler.disable(clip_grad_norm_)(parameters, max_norm)
    if max_norm != torch.inf:
        checks.number("max_norm", max_norm, low=0)
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    found = [(x, x.grad, *rows_and_values(x.grad)) for x in parameters if x.grad is not None]
    with torch.no_grad():
        norm = gradient_norm(
            [(rows, values, len(torch.atleast_1d(x))) for x, _, rows, values in found]
        )
        if isinstance(norm, float):
            needless = not max_norm < norm < torch.inf
            norm = torch.tensor(norm, dtype=torch.float32, device="cpu")
            if needless:
                return norm
        factor = torch.where(norm.isfinite() & (norm > max_norm), max_norm / norm, 1)
        for parameter, gradient, rows, values in found:
            own_factor = factor if factor.is_cpu else factor.to(values.device)
            if rows is None:
                gradient.mul_(own_factor)
            else:  # not in place: autograd may give the same values to two sparse gradients
                parameter.grad = torch.sparse_coo_tensor(
                    rows[None], values * own_factor, gradient.shape, check_invariants=False,
                    is_coalesced=gradient.is_coalesced(),
                )  # fmt: skip
    return norm
