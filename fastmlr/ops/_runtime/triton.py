"""One way to launch a Triton kernel."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
from torch import Tensor

from fastmlr._core import compat
from fastmlr.ops._runtime import cuda, gpu_settings

COMPILED: dict[tuple[Any, ...], Any] = {}
_MOST_REMEMBERED = 4096  # each new size adds an entry
_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any,
    stages: int = 1, warps: int = 8, registers: int = 255,
) -> None:  # fmt: skip
    """Runs on the device of the first argument, on that device's current stream.

    `registers` limits a thread's. Fewer let more programs wait for memory at once. With no limit
    at all, ptxas would aim for 128 and spill a few values to get there.
    """
    device = first.device
    if tuned := gpu_settings.launch_settings(kernel.__name__, device):
        stages, warps = tuned.get("stages", stages), tuned.get("warps", warps)
        registers = tuned.get("registers", registers)
    options = {"num_stages": stages, "num_warps": warps, "maxnreg": registers}
    if not first.is_cuda:
        with _interpreting():
            kernel[grid](first, *rest, **options)
        return
    # Triton takes longer to find the compiled kernel than to launch it. The key holds all that it
    # goes by. No kernel is compiled for the value of a float, which may be new at every step.
    key, arguments = [kernel.fn, stages, warps, registers], []
    for x in (first, *rest):
        if isinstance(x, Tensor):
            arguments.append(address := x.data_ptr())
            key.append((x.dtype, x.get_device(), address % 16))
        else:
            arguments.append(x)
            key.append(float if type(x) is float else x)
    with cuda.made_current(device):
        if (compiled := COMPILED.get(tuple(key))) is not None:
            compiled[(*grid, 1, 1)](*arguments)
            return
        if len(COMPILED) >= _MOST_REMEMBERED:
            COMPILED.clear()
        COMPILED[tuple(key)] = kernel[grid](first, *rest, **options)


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
