"""One way to launch a Triton kernel, and the facts about a card that launches depend on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from fastmlr._core import compat

# Without a register limit, ptxas aims for 128 and spills a few values to get there.
_REGISTERS = 255
_interpreter_lock = threading.Lock()  # it keeps the running program's number in a global


class Card(NamedTuple):
    multiprocessors: int
    fast_float64: bool


@cache
def card(device: torch.device) -> Card:
    """The interpreter takes the launches of an H100."""
    if device.type != "cuda":
        return Card(132, True)
    facts = torch.cuda.get_device_properties(device)
    return Card(
        facts.multi_processor_count, (facts.major, facts.minor) in ((8, 0), (9, 0), (10, 0))
    )


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, stages: int = 1, warps: int = 8
) -> None:
    """Runs on the device of the first argument, on that device's current stream."""
    with torch.cuda.device(first.device) if first.is_cuda else _interpreting():
        kernel[grid](first, *rest, num_stages=stages, num_warps=warps, maxnreg=_REGISTERS)


@contextmanager
def _interpreting() -> Iterator[None]:
    with _interpreter_lock, np.errstate(all="ignore"):  # a GPU is silent about NaN too
        if triton.__version__.startswith("3.6."):
            compat.mend_triton_loop_bounds()
        yield


def blocks(size: int, block: Any) -> int:
    """How many blocks cover `size`. `block` is an int or a kernel's constant."""
    return -(-size // block.__index__())


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()
