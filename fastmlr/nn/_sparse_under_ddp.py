"""Lets `DistributedDataParallel` average a layer's row-sparse gradients, and keep them sparse."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastmlr._core import collectives, compat

_prepared = weakref.WeakSet[nn.Module]()


class SparseUnderDDP(nn.EmbeddingBag):
    """DDP expects sparse gradients only from an embedding that says it is `sparse`.

    Nothing else of the embedding is used: list this after the layer's real base class.
    """

    padding_idx = None  # initialisers look for it in every embedding

    def __init__(self) -> None:
        nn.Module.__init__(self)


@compat.constant_when_compiled
def prepare_running_ddp() -> None:
    """Gives it a hook that works with NCCL too, which cannot add up sparse tensors."""
    ddp = compat.running_ddp()
    if ddp is not None and ddp not in _prepared:
        _prepared.add(ddp)
        if not compat.has_communication_hook(ddp):
            ddp.register_comm_hook(ddp.process_group, _average)


def _average(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradient, processes = bucket.buffer(), dist.get_world_size(group)
    if not gradient.is_sparse:
        work = dist.all_reduce(gradient.div_(processes), group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
    places, values = collectives.gather_entries(gradient, group)
    mean = torch.sparse_coo_tensor(
        torch.cat(places).T, values.div_(processes), gradient.shape, check_invariants=False
    )
    future = torch.futures.Future[Tensor](devices=None if mean.is_cpu else [mean.device])
    future.set_result(mean.coalesce())
    return future
