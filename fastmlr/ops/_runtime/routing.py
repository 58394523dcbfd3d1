"""Which back end takes a call, and by which route. torch.compile can trace all of this.

A back end is what the user names. A route is one of its ways to compute an op, such as a gather
or the vendor's dense product. An op picks a route by `crossovers`, unless one is being forced.
"""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from fastmlr._core import checks, compat
from fastmlr.ops._runtime import first_use

Backend = Literal["auto", "cpu", "triton", "cuda", "reference"]
BACKENDS = ("auto", "cpu", "triton", "cuda", "reference")

INSTALLED = {
    "triton": importlib.util.find_spec("triton") is not None,
    "cuda": importlib.util.find_spec("fastmlr._cuda") is not None,
}
_HOW_TO_INSTALL = {
    "triton": "Triton is not installed; it runs on Linux (pip install triton)",
    "cuda": "fastmlr was built without its CUDA kernels; to build them, put nvcc on PATH and "
    "reinstall with pip install -C cmake.define.FASTMLR_CUDA=ON",
}
_warned: set[str] = set()
_generations: dict[torch.device, int] = {}
_forced_route: str | None = None


def interpreting() -> bool:
    """Whether Triton kernels run on the CPU, in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def choose(backend: str, gpu_backend: str | None, name: str, x: Tensor, op: str = "") -> str:
    """Resolves `auto`, or makes sure that the named back end can take the argument `name`.

    An op with GPU kernels gives its name as `op`, under which they are checked on first use.
    """
    if backend == "auto":
        return _fastest(gpu_backend, x, op)
    checks.choice("backend", backend, BACKENDS)
    if backend == "reference":
        return backend
    if backend not in ("cpu", gpu_backend):
        kernels = "'cpu'" if gpu_backend is None else f"'cpu', {gpu_backend!r}"
        raise ValueError(
            f"backend must be 'auto', {kernels} or 'reference' for this op, got {backend!r}"
        )
    if x.dtype == torch.float64:
        raise TypeError(
            f"backend={backend!r} needs {name} in float32, float16 or bfloat16, got {x.dtype}"
        )
    on_cpu = backend == "cpu" or (backend == "triton" and x.is_cpu and interpreting())
    if not (x.is_cpu if on_cpu else has_kernels(x.device)):
        place = "the CPU" if on_cpu else "an NVIDIA GPU of compute capability 8.0 or later"
        raise ValueError(f"backend={backend!r} needs {name} on {place}, got {x.device}")
    if backend != "cpu" and not INSTALLED[backend]:
        raise RuntimeError(_HOW_TO_INSTALL[backend])
    return backend


def choose_differentiable(
    backend: str, gpu_backend: str, name: str, x: Tensor, op: str = ""
) -> str:
    """`choose` for an op with a gradient. The kernels serve only autograd's reverse mode."""
    if backend == "auto" and x.is_cpu and x.dtype != torch.float64 and not compat.is_transformed():
        return "cpu"  # the usual case, in the fewest steps
    if not (compat.in_forward_mode() or compat.in_functional_gradient()):
        return choose(backend, gpu_backend, name, x, op)
    checks.choice("backend", backend, BACKENDS)
    if backend not in ("auto", "reference"):
        raise RuntimeError(
            "the kernels have no forward-mode or torch.func derivative; pass backend='reference', "
            f"got backend={backend!r}"
        )
    return "reference"


def _fastest(gpu_backend: str | None, x: Tensor, op: str) -> str:
    if x.dtype == torch.float64 or (compat.is_transformed() and _exporting_to_onnx()):
        return "reference"
    if x.is_cpu:
        return "cpu"
    if gpu_backend is None or not has_kernels(x.device):
        return "reference"
    if INSTALLED[gpu_backend]:
        return gpu_backend if first_use.passes(op, x.device, x.dtype) else "reference"
    if not torch.compiler.is_compiling() and gpu_backend not in _warned:
        _warned.add(gpu_backend)
        warnings.warn(f"Using the slow reference: {_HOW_TO_INSTALL[gpu_backend]}.", stacklevel=5)
    return "reference"


def _exporting_to_onnx() -> bool:
    # The first two are quick, and keep torch.onnx from being imported for nothing.
    tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()


def has_kernels(gpu: torch.device) -> bool:
    return gpu.type == "cuda" and torch.version.hip is None and _generation(gpu) >= 8


@compat.constant_when_compiled
def _generation(gpu: torch.device) -> int:
    if gpu.index is None or gpu not in _generations:
        _generations[gpu] = torch.cuda.get_device_properties(gpu).major
    return _generations[gpu]


@cache
def launchers(op_package: str, backend: str) -> ModuleType:
    """An op's cpu.py, triton.py or cuda.py. Imported on first use, as Triton is slow to load."""
    return importlib.import_module(f"{op_package}.{backend}")


def forced_route() -> str | None:
    """The route that is being checked or timed. An op takes it wherever it gives a right result."""
    return _forced_route


@contextmanager
def forcing(route: str | None) -> Iterator[None]:
    """For the whole process, because a backward pass may run on another thread."""
    global _forced_route
    before, _forced_route = _forced_route, route
    try:
        yield
    finally:
        _forced_route = before
