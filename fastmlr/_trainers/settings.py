"""Settings that check themselves.

A trainer lists its settings as the fields of a dataclass. A field's type, such as `Count | None`,
carries the check of its values: `check(name, value)` raises, or returns a plain Python value.
"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numpy as np
import torch

from fastmlr._core import checks

Check = Callable[[str, Any], Any]


def at_least(low: int) -> Check:
    def check(name: str, value: int) -> int:
        if checks.integer(name, value, low) > sys.maxsize:
            raise ValueError(f"{name} must fit in 64 bits, got {value}")
        return int(value)

    return check


def one_of(*options: str) -> Check:
    def check(name: str, value: str) -> str:
        checks.choice(name, value, options)
        return value

    return check


def _instance(kind: type, expected: str, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    return value


def _share(name: str, value: float) -> float:
    if not 0 <= checks.number(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


Flag = Annotated[bool, partial(_instance, bool, "true or false")]
Text = Annotated[str, partial(_instance, str, "text")]
Natural = Annotated[int, at_least(0)]
Count = Annotated[int, at_least(1)]
Number = Annotated[float, checks.number]
NonNegative = Annotated[float, partial(checks.number, low=0)]
Positive = Annotated[float, checks.positive]
BelowOne = Annotated[float, partial(checks.number, low=0, below=1)]
Share = Annotated[float, _share]
PositiveShare = Annotated[Share, checks.positive]


def checked(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, after the checks of the fields that it names in the dataclass `kind`."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: _checked(name, hints[name], value) for name, value in given.items()}


def _checked(name: str, hint: Any, value: Any) -> Any:
    if get_origin(hint) is not Annotated and type(None) in get_args(hint):
        if value is None:
            return None
        hint = get_args(hint)[0]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    for check in get_args(hint)[1:]:
        value = check(name, value)
    return value


def as_json(value: Any) -> Any:
    """A setting or a fitted attribute as JSON takes it. NaN and a generator become None."""
    if isinstance(value, (list, tuple, np.ndarray)):
        return [as_json(x) for x in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.random.RandomState) or value != value:
        return None
    return str(value) if isinstance(value, torch.device) else value
