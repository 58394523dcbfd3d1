"""What is checked or timed: a user's function, or one of fastmlr's own ways to compute an op."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fastmlr.ops._runtime import cpu, routing
from fastmlr.ops._runtime.cases import Form, Function, Problem


@dataclass(frozen=True)
class Subject:
    backend: str = "auto"
    instruction_set: str | None = None  # of the CPU kernels
    route: str | None = None
    function: Function | None = None  # a user's, in place of fastmlr's

    def __str__(self) -> str:
        if self.function is not None:
            named = getattr(self.function, "func", self.function)  # inside a functools.partial
            return getattr(named, "__name__", type(named).__name__)
        interpreted = self.backend == "triton" and routing.interpreting()
        details = [self.instruction_set, self.route, "interpreter" if interpreted else None]
        return self.backend + (f" ({', '.join(filter(None, details))})" if any(details) else "")

    @contextmanager
    def selected(self) -> Iterator[None]:
        """`form` is to be made and called inside this."""
        before = os.environ.get("FASTMLR_CPU_ISA", "")
        os.environ["FASTMLR_CPU_ISA"] = self.instruction_set or before
        try:
            with routing.forcing(self.route):
                yield
        finally:
            os.environ["FASTMLR_CPU_ISA"] = before

    def form(self, problem: Problem) -> Form:
        if self.function is None:
            return problem.ours(self.backend)
        return problem.form(partial(_call_or_decline, self.function))


def _call_or_decline(function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """A function leaves out an option of the op by not having its keyword."""
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        for name in keywords:
            is_refused = f"unexpected keyword argument '{name}'" in str(error)
            if is_refused and name not in inspect.signature(function).parameters:
                raise NotImplementedError(f"it has no argument {name}") from error
        raise


def users(function: Function, name: str = "function") -> Subject:
    if not callable(function):
        raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    return Subject(function=function)


def kernel_backend(op: type[Problem], device: torch.device, dtype: torch.dtype) -> str | None:
    """The back end that has kernels for this op here, if one does."""
    if dtype == torch.float64:
        return None
    if device.type == "cpu" or op.gpu_backend is None:
        return "cpu" if device.type == "cpu" else None
    usable = routing.INSTALLED[op.gpu_backend] and routing.has_kernels(device)
    return op.gpu_backend if usable else None


def instruction_sets(backend: str) -> list[Subject]:
    """The back end; for the CPU kernels, on each instruction set unless one is being forced."""
    if backend != "cpu":
        return [Subject(backend)]
    forced = os.environ.get("FASTMLR_CPU_ISA")
    return [
        Subject("cpu", x) for x in ([cpu.instruction_set()] if forced else cpu.INSTRUCTION_SETS)
    ]


def routes(op: type[Problem], backend: str | None) -> list[Subject]:
    return [Subject(backend, route=name) for name in op.routes.get(backend, ())] if backend else []


def built_in(
    op: type[Problem], device: torch.device, dtype: torch.dtype, backend: str | None
) -> list[Subject]:
    """Every way of the named back end, or of all that serve the op on this device."""
    if backend is not None:
        return [*instruction_sets(backend), *routes(op, backend)]
    kernels = kernel_backend(op, device, dtype)
    return [*(built_in(op, device, dtype, kernels) if kernels else []), Subject("reference")]
