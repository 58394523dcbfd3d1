"""What a benchmark ran on, and what that machine can do at best."""

import importlib.metadata
import platform
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

import fastmlr
from fastmlr.ops._runtime import cpu, routing
from fastmlr.testing._timing import time_interleaved


def describe(device: torch.device) -> dict[str, Any]:
    facts = {
        "fastmlr": fastmlr.__version__,
        "torch": str(torch.__version__),
        "processor": _processor(),
        "instruction set": cpu.instruction_set(),
        "threads": torch.get_num_threads() if cpu.THREADED else 1,
    }
    return facts | (_gpu(device) if device.type == "cuda" else {})


def describe_installation() -> dict[str, Any]:
    """The versions, the processor, the GPU and the back ends that `fastmlr info` shows.

    Example:
        >>> import fastmlr
        >>> fastmlr.testing.describe_installation()["fastmlr"] == fastmlr.__version__
        True
    """
    has_gpu = torch.cuda.is_available()
    facts = describe(torch.device("cuda" if has_gpu else "cpu"))
    facts.setdefault("gpu", "none")
    threading = "on torch's threads" if cpu.THREADED else "on one thread, as torch has no OpenMP"
    facts["cpu back end"] = f"runs {', '.join(cpu.INSTRUCTION_SETS)} here, {threading}"
    facts["triton back end"] = "Triton is not installed"
    if routing.INSTALLED["triton"]:
        where = "" if has_gpu else ", in its interpreter only"
        facts["triton back end"] = f"Triton {importlib.metadata.version('triton')}{where}"
    facts["cuda back end"] = "built" if routing.INSTALLED["cuda"] else "not built (needs nvcc)"
    return facts


def _processor() -> str:
    """With its family and model, since a virtual machine gives many processors one name."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.processor() or platform.machine()
    return f"{facts['model name']}, family {facts['cpu family']} model {facts['model']}"


def _gpu(device: torch.device) -> dict[str, Any]:
    import pynvml as nvml

    properties = torch.cuda.get_device_properties(device)
    facts = {"gpu": properties.name, "compute capability": f"{properties.major}.{properties.minor}"}
    try:
        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
        return facts | {
            "driver": nvml.nvmlSystemGetDriverVersion(),
            "sm clock, MHz": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
            "memory clock, MHz": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM),
            "power, W": nvml.nvmlDeviceGetPowerUsage(card) // 1000,
            "power limit, W": nvml.nvmlDeviceGetEnforcedPowerLimit(card) // 1000,
            "memory in use, MB": nvml.nvmlDeviceGetMemoryInfo(card).used // 10**6,
        }
    except nvml.NVMLError as error:  # containers and MIG slices often hide these
        return facts | {"nvml": f"not available: {error}"}


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float

    def shortest_time(self, flops: float, size: int) -> float:
        return max(flops / self.flops_per_second, size / self.bytes_per_second)


@cache
def roofline(device: torch.device, dtype: torch.dtype) -> Roofline:
    """Measured: the FMA units or the vendor's GEMM, and a copy far larger than the caches."""
    source = torch.ones(2**26, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    copy = time_interleaved({"": [lambda: target.copy_(source)]}, device, 0.2)[""].median
    if device.type == "cpu":  # a vector holds half as many float64s; the half types are widened
        peak = _fma_peak() / (2 if dtype == torch.float64 else 1)
    else:
        peak = _gemm_peak(device, dtype)
    return Roofline(peak, 2 * source.nbytes / copy)


def _fma_peak() -> float:
    rates = []
    for _ in range(20):
        began = time.perf_counter()
        rates.append(cpu.multiply_add(2_000_000) / (time.perf_counter() - began))
    return max(rates)


def _gemm_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Tensor cores need three TF32 products for one that is accurate to float32."""
    square = torch.randn(8192, 8192, device=device).to(dtype)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        seconds = time_interleaved({"": [lambda: square @ square]}, device, 0.2)[""].median
    finally:
        matmul.fp32_precision = before
    return 2 * len(square) ** 3 / seconds / (3 if dtype == torch.float32 and square.is_cuda else 1)
