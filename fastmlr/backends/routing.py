"""Which back end takes a call. Everything here can be traced by torch.compile."""

import importlib
import importlib.util
import os
import warnings
from functools import cache
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from fastmlr._core import checks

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


def interpreting() -> bool:
    """Whether Triton kernels run on the CPU, in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def choose(backend: str, gpu_backend: str, name: str, x: Tensor) -> str:
    """Resolves `auto`, or makes sure that the named back end can take the argument `name`."""
    checks.choice("backend", backend, BACKENDS)
    if backend == "auto":
        return _fastest(gpu_backend, x)
    if backend == "reference":
        return backend
    if backend not in ("cpu", gpu_backend):
        raise ValueError(
            f"backend must be 'auto', 'cpu', {gpu_backend!r} or 'reference' for this op, "
            f"got {backend!r}"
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


def _fastest(gpu_backend: str, x: Tensor) -> str:
    if x.dtype == torch.float64:
        return "reference"
    if x.is_cpu:
        return "cpu"
    if not has_kernels(x.device):
        return "reference"
    if INSTALLED[gpu_backend]:
        return gpu_backend
    if not torch.compiler.is_compiling() and gpu_backend not in _warned:
        _warned.add(gpu_backend)
        warnings.warn(f"Using the slow reference: {_HOW_TO_INSTALL[gpu_backend]}.", stacklevel=5)
    return "reference"


def has_kernels(gpu: torch.device) -> bool:
    return (
        gpu.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_properties(gpu).major >= 8
    )


@cache
def launchers(backend: str) -> ModuleType:
    """Imported on first use, so that `import fastmlr` does not load Triton."""
    return importlib.import_module(f"fastmlr.backends.{backend}")
