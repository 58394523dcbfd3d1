"""Lets transformers' `Trainer`, as it comes, train a head whose gradients are row-sparse."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastmlr._core import compat
from fastmlr.optim import RowAdagrad, RowAdam

_heads = weakref.WeakSet[nn.Module]()


def allow_sparse_gradients(head: nn.Module) -> None:
    _heads.add(head)
    _extend_torch()


@cache
def _extend_torch() -> torch.library.Library:
    """The result is kept by the cache, as the kernels last only while it lives."""
    hook = register_optimizer_step_pre_hook(_make_dense)
    hook.hooks_dict_ref().move_to_end(hook.id, last=False)  # type: ignore[union-attr]
    # Trainer takes torch's norm of the gradients at each step, even if it does not clip them.
    library = torch.library.Library("aten", "IMPL")
    for device in "SparseCPU", "SparseCUDA":
        if not compat.has_kernel("aten::linalg_vector_norm", device):
            library.impl("linalg_vector_norm", _sparse_norm, device)
    return library


def _sparse_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or keepdim or ord < 0:
        raise NotImplementedError("a sparse tensor has only a whole norm, of an order from 0 up")
    indices, values = compat.sparse_parts(x)
    if not (len(indices) and (indices[0].diff() > 0).all()):  # entries may repeat, and add up
        values = x.coalesce().values()
    return torch.linalg.vector_norm(values, ord, dtype=dtype)


def _make_dense(optimiser: Optimizer, *_: Any) -> None:
    """For any optimiser that does not update by rows. It runs before the hook that refuses them."""
    if torch.compiler.is_compiling() or isinstance(optimiser, (RowAdam, RowAdagrad, SparseAdam)):
        return
    ours = {x for head in _heads for x in head.parameters()}
    for parameter in (x for group in optimiser.param_groups for x in group["params"] if x in ours):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
