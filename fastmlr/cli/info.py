import importlib.metadata

import torch

from fastmlr.cli.options import parse_device
from fastmlr.ops._runtime import cpu, routing
from fastmlr.terminal import print_table
from fastmlr.testing import _hardware as hardware


def info() -> None:
    """Show the back ends that are built, the instruction set and the GPU."""
    facts = hardware.describe(parse_device(None))
    facts.setdefault("gpu", "none")
    threading = "on torch's threads" if cpu.THREADED else "on one thread, as torch has no OpenMP"
    facts["cpu back end"] = f"runs {', '.join(cpu.INSTRUCTION_SETS)} here, {threading}"
    facts["triton back end"] = (
        f"Triton {importlib.metadata.version('triton')}"
        + ("" if torch.cuda.is_available() else ", in its interpreter only")
        if routing.INSTALLED["triton"]
        else "Triton is not installed"
    )
    facts["cuda back end"] = "built" if routing.INSTALLED["cuda"] else "not built (needs nvcc)"
    print_table(["", "this installation"], facts.items(), text_columns=2)
