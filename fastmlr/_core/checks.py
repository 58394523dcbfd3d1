"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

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
    if value.device != leader.device:
        raise ValueError(
            f"{name} must be on the device of {leader_name} ({leader.device}), got {value.device}"
        )


def integer(name: str, value: int, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return value if isinstance(value, torch.SymInt) else int(value)


def number(name: str, value: float, low: float = -math.inf, below: float = math.inf) -> float:
    """A finite Python number in [low, below)."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (low <= value < below and value > -math.inf):
        limits = "" if low == -math.inf else f" in [{low}, {below})"
        raise ValueError(f"{name} must be a finite number{limits}, got {value}")
    return float(value)


def positive(name: str, value: float) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)


def choice(name: str, value: object, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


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
