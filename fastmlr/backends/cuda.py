"""Launchers of the CUDA kernels in csrc/cuda."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor, cuda

from fastmlr.backends import outputs
from fastmlr.backends.native import address, batched_shape, matrix

_module = importlib.import_module("fastmlr._cuda")


def _processors(device: torch.device) -> int:
    return int(cuda.get_device_properties(device).multi_processor_count)


def _workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def _launch(op: Callable[..., None], x: Tensor, *arguments: object) -> None:
    """Runs `op` on the device of `x` and its current stream, for problems of the shape of `x`."""
    device = x.device
    allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    with cuda.device(device):
        stream = cuda.current_stream(device).cuda_stream
        context = x.get_device(), stream, _processors(device), allow_tf32
        op(context, lambda size: _workspace(x, size), *batched_shape(x), *arguments)


def stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    results = outputs.stress(z, with_gradient)
    _launch(_module.stress, z, *map(matrix, (z, dissimilarity, weights)), *map(address, results))
    return results


def dcca(
    p: Tensor, e: Tensor, alpha: float, with_p: bool, with_e: bool
) -> tuple[Tensor, Tensor, Tensor]:
    results = outputs.dcca(p, with_p, with_e)
    _launch(_module.dcca, p, alpha, matrix(p), matrix(e), *map(address, results))
    return results
