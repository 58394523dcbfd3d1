"""Checks of plain Python values, for code that must not import torch. `checks` has them too."""

import math
import numbers


def integer(name: str, value: int, low: int, high: float = math.inf) -> int:
    if type(value) is int and low <= value <= high:  # first, as small ops feel every step here
        return value
    traced = type(value).__name__ == "SymInt"  # a size under torch.compile
    if isinstance(value, bool) or not (traced or isinstance(value, (int, numbers.Integral))):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return value if traced else int(value)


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
