"""Cases that between them take every branch of the launchers, and a way to plant a fault."""

import importlib.util
from pathlib import Path

import torch

from fastmlr.validation.problem import Case

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
BRANCHES = {
    "prior in one launch": (
        "topk_prior", Case({"n": 70, "d": 35, "k": 67}, options=("softmax", "backward")), BF16,
    ),
    "given similarities that fill the buffers": (
        "topk_prior", Case({"n": 290, "d": 1, "k": 3}, options=("precomputed",)), F16,
    ),
    "gradient of given similarities": (
        "topk_prior", Case({"n": 9, "d": 1, "k": 4}, options=("precomputed", "backward")), F32,
    ),
    "prior over split columns": (
        "topk_prior", Case({"n": 515, "d": 35, "k": 8}, "clusters"), F32,
    ),
    "prior with a gradient in pieces": (
        "topk_prior", Case({"n": 130, "d": 3, "k": 3}, options=("backward",)), F32,
    ),
    "prior from one plane": (
        "topk_prior", Case({"n": 321, "d": 5, "k": 4}, options=("softmax",)), F16,
    ),
    "nearest over split columns": (
        "nearest", Case({"queries": 3, "n": 600, "d": 130, "k": 9}), F32,
    ),
    "nearest in two blocks of queries": (
        "nearest", Case({"queries": 130, "n": 70, "d": 9, "k": 3}, options=("cosine",)), BF16,
    ),
    "plain hubs in a batch": (
        "propagate", Case({"batch": 2, "n": 200, "k": 5, "d": 35}, "hubs", ("edges",)), F32,
    ),
    "leaky hubs in a batch": (
        "propagate", Case({"batch": 2, "n": 200, "k": 5, "d": 35}, "hubs", ("leaky",)), BF16,
    ),
    "residual alone": (
        "propagate", Case({"n": 33, "k": 9, "d": 32}, options=("residual",)), F16,
    ),
    "edge gradient through the activation": (
        "propagate",
        Case({"batch": 2, "n": 3, "k": 2, "d": 65}, options=("leaky", "residual", "edges")),
        F32,
    ),
    "edge gradient in parts": (
        "propagate", Case({"batch": 6, "n": 35, "k": 9, "d": 65}, options=("leaky", "edges")), BF16,
    ),
    "labels last": ("sasc", Case({"batch": 33, "n": 140, "k": 3}, "hubs"), F16),
}  # fmt: skip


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
