"""What a launch on CPU tensors needs of Triton's interpreter."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton

_lock = threading.Lock()  # the interpreter keeps the running program's number in a global


@contextmanager
def interpreting() -> Iterator[None]:
    with _lock, np.errstate(all="ignore"):  # a GPU is silent about NaN too
        if triton.__version__.startswith("3.6."):
            _mend_loop_bounds()
        yield


@cache
def _mend_loop_bounds() -> None:
    """Triton 3.6 takes int() of an array of one element, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
