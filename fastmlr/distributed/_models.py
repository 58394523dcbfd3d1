"""What a model that holds a sharded layer needs in place of torch's own tools."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastmlr import optim
from fastmlr._core import checks, compat
from fastmlr.distributed._sharded_linear_loss import sharded_layers, sharded_names


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """`DistributedDataParallel` for all of a model but its sharded layers.

    Args:
        model: It may hold any number of `ShardedLinearLoss`.
        **options: As for `DistributedDataParallel`.

    Returns:
        The wrapped model, or without a process group the model itself.

    Example:
        >>> import fastmlr
        >>> head = fastmlr.distributed.ShardedLinearLoss(16, 5000)
        >>> fastmlr.distributed.data_parallel(head) is head
        True
    """
    if not (dist.is_available() and dist.is_initialized()):
        return model
    compat.hide_from_ddp(model, sharded_names(model))
    return DistributedDataParallel(model, **options)


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """A model's state dict, in which each sharded layer is a whole `torch.nn.Linear` on the CPU.

    All processes call it together, and each gets the result. It loads into any number of shards.

    Args:
        model: A `ShardedLinearLoss`, or a model that holds some.

    Example:
        >>> import torch, fastmlr
        >>> head = fastmlr.distributed.ShardedLinearLoss(16, 5000)
        >>> torch.nn.Linear(16, 5000).load_state_dict(fastmlr.distributed.whole_state_dict(head))
        <All keys matched successfully>
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    state = model.state_dict()
    for prefix, layer in sharded_layers(model):
        for key in layer.state_dict():
            state[prefix + key.partition(".")[2]] = layer._gather_whole(state.pop(prefix + key))
    return state


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clips by the norm of the whole model's gradient, the other processes' shards included.

    With the norm of its own part alone, each process would scale the layers that they share
    differently. All processes call it together. Gradients may be row-sparse.

    Args:
        model: A `ShardedLinearLoss`, or a model that holds some.
        max_norm: At least 0. Infinity only measures.

    Returns:
        The norm before clipping. If it is not finite, the gradients stay as they are.

    Example:
        >>> import torch, fastmlr
        >>> head = fastmlr.distributed.ShardedLinearLoss(2, 2)
        >>> head.shard.weight.grad = torch.ones(2, 2)
        >>> fastmlr.distributed.clip_grad_norm_(head, 1.0), head.shard.weight.grad[0]
        (tensor(2.), tensor([0.5000, 0.5000]))
    """
    if max_norm != torch.inf:
        checks.number("max_norm", max_norm, low=0)
    layers = [layer for _, layer in sharded_layers(model)]
    sharded = {x for layer in layers for x in layer.parameters()}
    shared = [x for x in model.parameters() if x not in sharded]
    square = optim.clip_grad_norm_(shared, torch.inf).square()
    for layer in layers:
        part = optim.clip_grad_norm_(layer.parameters(), torch.inf).square()
        part = part.to(layer.shard.weight.device)
        if len(layer.labels) < layer.out_features:
            dist.all_reduce(part, group=layer.group)
        square = square + part
    norm = square.sqrt()
    factor = torch.where(norm.isfinite() & (norm > max_norm), max_norm / norm, 1)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
    return norm
