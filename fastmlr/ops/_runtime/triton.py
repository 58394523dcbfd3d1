"""One way to launch a Triton kernel."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from fastmlr._core import compat
from fastmlr.ops._runtime import gpu_settings

# Without a register limit, ptxas aims for 128 and spills a few values to get there.
_REGISTERS = 255
_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, stages: int = 1, warps: int = 8
) -> None:
    """Runs on the device of the first argument, on that device's current stream."""
    tuned = gpu_settings.launch_settings(kernel.__name__, first.device)
    stages, warps = tuned.get("stages", stages), tuned.get("warps", warps)
    with torch.cuda.device(first.device) if first.is_cuda else _interpreting():
        kernel[grid](first, *rest, num_stages=stages, num_warps=warps, maxnreg=_REGISTERS)


@contextmanager
def _interpreting() -> Iterator[None]:
    # A GPU is silent about NaN too.
    with _interpreter_lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        if triton.__version__.startswith("3.6."):
            compat.mend_triton_loop_bounds()
        yield


def blocks(size: int, block: Any) -> int:
    """How many blocks cover `size`. `block` is an int or a kernel's constant."""
    return -(-size // block.__index__())


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()
