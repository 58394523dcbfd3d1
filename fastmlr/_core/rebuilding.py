"""Making a model from a saved description, which may have been edited to say anything."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastmlr.store import PathLike

_FACTORIES = {
    torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange,
    torch.linspace,
}  # fmt: skip


@contextmanager
def rebuilding(folder: PathLike, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Stops modules from growing far past the saved tensors, and gives any failure one line."""
    try:
        with _Allowance(tensors):
            yield
    except (
        ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, RuntimeError,
        TypeError, ValueError,
    ) as error:  # fmt: skip
        raise ValueError(f"the model in {folder} is damaged: {error!r:.300}") from error


class _Allowance(TorchFunctionMode):
    """Counts each new tensor before it has memory. The slack is for those that are not saved."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors_left = 4 * len(saved) + 1000
        self.numbers_left = 4 * sum(x.numel() for x in saved.values()) + 2**25

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.tensors_left -= 1
            self.numbers_left -= _size(func, args, kwargs)
            if min(self.tensors_left, self.numbers_left) < 0:
                raise ValueError("its sizes are far larger than those of its weights")
        return func(*args, **kwargs)


def _size(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> int:
    """From the arguments: a trial on the meta device would import torch's compiler."""
    if factory is torch.linspace:
        return int(kwargs.get("steps", args[-1]))
    if factory is torch.arange:
        return int(max(map(abs, [*args[:2], kwargs.get("end", 0)])))
    shape = kwargs.get("size", args)
    return int(math.prod(shape[0] if shape and isinstance(shape[0], list | tuple) else shape))
