"""Finds each op's cases.py, and turns what a user names into an op, a case and a dtype."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fastmlr import ops
from fastmlr._core import checks
from fastmlr.ops._runtime.cases import Case, Problem

OPS: dict[str, type[Problem]] = {
    folder.name: importlib.import_module(f"{ops.__name__}.{folder.name}.cases").PROBLEM
    for folder in sorted(pkgutil.iter_modules(ops.__path__), key=lambda folder: folder.name)
    if folder.ispkg and not folder.name.startswith("_")
}
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


def find_op(op: Any, name: str = "op") -> type[Problem]:
    """By its name, or by the op's own function."""
    op = getattr(op, "__name__", op)
    checks.choice(name, op, tuple(OPS))
    return OPS[op]


def find_dtype(dtype: torch.dtype | str, name: str = "dtype") -> torch.dtype:
    checks.choice(name, dtype_name(dtype), tuple(DTYPES))
    return DTYPES[dtype_name(dtype)]


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def size_names(op: type[Problem]) -> list[str]:
    return [*op.benchmarks[0].shape, *op.optional_sizes]


def shaped_case(op: type[Problem], sizes: Mapping[str, int]) -> Case:
    """The op's first benchmark, with these sizes in place of its own."""
    if not isinstance(sizes, Mapping) or not set(sizes) <= set(size_names(op)):
        raise ValueError(
            f"shape must be a dict of sizes of {op.op} ({', '.join(size_names(op))}), got {sizes!r}"
        )
    shape = op.benchmarks[0].shape | {
        name: checks.integer(f"the size {name}", size, 1) for name, size in sizes.items()
    }
    if "k" in shape and "k" not in sizes:
        shape["k"] = min(shape["k"], shape["n"])
    return replace(op.benchmarks[0], shape=shape, target=None)
