"""What the launchers of the CUDA kernels in csrc/cuda share."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor, cuda

from fastmlr.ops._runtime.native import batched_shape


@cache
def _module() -> ModuleType:
    return importlib.import_module("fastmlr._cuda")


def _processors(device: torch.device) -> int:
    return int(cuda.get_device_properties(device).multi_processor_count)


def _workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def launch(kernel: str, x: Tensor, *arguments: object) -> None:
    """Runs on the device of `x` and its current stream, for problems of the shape of `x`."""
    device = x.device
    allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    with cuda.device(device):
        stream = cuda.current_stream(device).cuda_stream
        context = x.get_device(), stream, _processors(device), allow_tf32
        getattr(_module(), kernel)(
            context, lambda size: _workspace(x, size), *batched_shape(x), *arguments
        )
