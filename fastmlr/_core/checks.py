"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmlr._core.value_checks import choice as choice
from fastmlr._core.value_checks import integer as integer
from fastmlr._core.value_checks import number as number
from fastmlr._core.value_checks import positive as positive

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def tensor(name: str, value: object, ranks: tuple[int, ...], layout: str) -> None:
    """A dense, non-empty floating-point tensor. `layout` spells out its shapes for the message."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")
    if value.ndim not in ranks or value.numel() == 0:
        raise ValueError(f"{name} must have a non-empty shape {layout}, got {list(value.shape)}")


def shape(name: str, value: Tensor, expected: Sequence[int], reason: str) -> None:
    if value.shape != tuple(expected):
        raise ValueError(
            f"{name} must have shape {list(expected)} {reason}, got {list(value.shape)}"
        )


def same_device(name: str, value: Tensor, leader_name: str, leader: Tensor) -> None:
    if not (value.is_cpu and leader.is_cpu) and value.device != leader.device:
        raise ValueError(
            f"{name} must be on the device of {leader_name} ({leader.device}), got {value.device}"
        )


def device(name: str, value: str | torch.device) -> torch.device:
    """A device that this machine has."""
    try:
        parsed = torch.device(value)
        count = torch.get_device_module(parsed).device_count()
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name} must be like cpu, cuda or cuda:1, got {value!r}") from error
    if (parsed.index or 0) >= count:
        raise ValueError(f"{name} is {value}, but torch finds {count} such devices here")
    return parsed
