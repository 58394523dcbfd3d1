"""What the launchers of the C++ kernels in csrc/cpu share."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

module = importlib.import_module("fastmlr._cpu")  # after torch, to share its OpenMP runtime
_KERNELS: dict[str, Any] = module.instruction_sets()

INSTRUCTION_SETS = tuple(_KERNELS)  # those that this processor runs, best first
THREADED: bool = module.threaded


def instruction_set() -> str:
    name = os.environ.get("FASTMLR_CPU_ISA") or INSTRUCTION_SETS[0]
    if name not in _KERNELS:
        raise ValueError(
            "FASTMLR_CPU_ISA must be an instruction set that this processor runs "
            f"({', '.join(INSTRUCTION_SETS)}), got {name!r}"
        )
    return name


def _workspace(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def launch(kernel: str, *arguments: object) -> None:
    getattr(_KERNELS[instruction_set()], kernel)(torch.get_num_threads(), _workspace, *arguments)


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def multiply_add(rounds: int) -> float:
    """Keeps every thread's FMA units busy, and returns the floating-point operations done."""
    return float(_KERNELS[instruction_set()].multiply_add(torch.get_num_threads(), rounds))
