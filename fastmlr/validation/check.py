"""Runs cases on a back end and compares them with float64."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastmlr.backends import cpu, routing
from fastmlr.validation.problem import Case, Problem, tolerance


@dataclass(frozen=True)
class Route:
    """A back end and, for the CPU kernels, an instruction set."""

    backend: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        if self.backend == "triton" and routing.interpreting():
            return "triton (interpreter)"
        return f"{self.backend} ({self.instruction_set})" if self.instruction_set else self.backend

    @contextmanager
    def selected(self) -> Iterator[None]:
        before = os.environ.get("FASTMLR_CPU_ISA", "")
        os.environ["FASTMLR_CPU_ISA"] = self.instruction_set or before
        try:
            yield
        finally:
            os.environ["FASTMLR_CPU_ISA"] = before


@dataclass(frozen=True)
class Verdict:
    op: str
    route: str
    dtype: str
    case: str
    errors: dict[str, float]
    tolerance: float

    @property
    def worst(self) -> float:
        return max(self.errors.values())

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


def routes(op: type[Problem], device: torch.device, backend: str | None) -> list[Route]:
    """The named back end, or all that serve the op on this device."""
    if backend is None:
        kernel = "cpu" if device.type == "cpu" else op.gpu_backend
        available = kernel == "cpu" or (routing.INSTALLED[kernel] and routing.has_kernels(device))
        return [*(routes(op, device, kernel) if available else []), Route("reference")]
    if backend == "cpu":
        forced = os.environ.get("FASTMLR_CPU_ISA")
        names = [cpu.instruction_set()] if forced else cpu.INSTRUCTION_SETS
        return [Route("cpu", name) for name in names]
    return [Route(backend)]


def check(
    op: type[Problem], case: Case, route: Route, device: torch.device, dtype: torch.dtype
) -> Verdict:
    problem = op(case, device, dtype)
    with route.selected():
        errors = problem.errors(problem.ours(route.backend))
    return Verdict(op.op, str(route), dtype_name(dtype), str(case), errors, tolerance(dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
