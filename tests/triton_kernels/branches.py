"""The Triton branches of the ops' cases.py, and a way to plant a fault."""

import importlib.util
from pathlib import Path

import torch
from support import each

from fastmlr.testing._ops import OPS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
BRANCHES = {
    f"{op}: {branch.name}": (op, branch.case, branch.dtype, branch.route)
    for op, branch in each("branches")
    if OPS[op].gpu_backend == "triton"
}


def with_fault(module, right, wrong, folder):
    """A copy of `module` with one piece of its source replaced."""
    source = Path(module.__file__).read_text("utf-8")
    assert source.count(right) == 1
    path = folder / "faulty.py"
    path.write_text(source.replace(right, wrong), "utf-8")
    spec = importlib.util.spec_from_file_location("faulty", path)
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy
