"""Finds each op's cases.py, and turns what a user names into an op, a case and a dtype."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from fastmlr import ops
from fastmlr._core import checks
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, Problem

OPS: dict[str, type[Problem]] = {
    name: importlib.import_module(f"{ops.__name__}.{name}.cases").PROBLEM for name in ops.NAMES
}
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


def as_list(value: Any) -> list[Any]:
    """Of an argument that takes one thing or several."""
    return list(value) if isinstance(value, (list, tuple)) else [value]


def find_ops(wanted: Any, function: object, backend: str | None, sizes: Any) -> list[type[Problem]]:
    """By name or by their own functions; or else all that have this back end and these sizes."""
    if backend is not None:
        checks.choice("backend", backend, routing.BACKENDS)
    if wanted is None:
        found = [x for x in OPS.values() if backend not in {*routing.INSTALLED} - {x.gpu_backend}]
        found = [x for x in found if _has_sizes(x, sizes)] or found
    else:
        names = [getattr(op, "__name__", op) for op in as_list(wanted)]
        for name in names or [wanted]:
            checks.choice("op", name, tuple(OPS))
        found = [OPS[name] for name in dict.fromkeys(names)]
    if function is not None and len(found) != 1:
        raise ValueError(f"op must be the one op that the function computes, got {wanted!r}")
    if sizes is not None and not all(_has_sizes(op, sizes) for op in found):
        listing = "; ".join(f"{op.op} has {', '.join(_size_names(op))}" for op in found)
        raise ValueError(f"shape must be a dict of an op's sizes ({listing}), got {sizes!r}")
    return found


def matching(
    cases: list[tuple[type[Problem], Case]], patterns: str | Sequence[str]
) -> list[tuple[type[Problem], Case]]:
    """Those whose name fits one of the shell-style patterns."""
    if not all(isinstance(pattern, str) for pattern in as_list(patterns)):
        raise TypeError(f"cases must be a pattern such as 'bce*', or several, got {patterns!r}")
    chosen = [
        (op, case)
        for op, case in cases
        if any(fnmatchcase(op.name_of(case), pattern) for pattern in as_list(patterns))
    ]
    if not chosen:
        listing = ", ".join(repr(op.name_of(case)) for op, case in cases[:5])
        raise ValueError(f"cases must match a name, such as {listing}, got {patterns!r}")
    return chosen


def find_dtype(dtype: torch.dtype | str, name: str = "dtype") -> torch.dtype:
    checks.choice(name, dtype_name(dtype), tuple(DTYPES))
    return DTYPES[dtype_name(dtype)]


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def _size_names(op: type[Problem]) -> list[str]:
    return [*op.benchmarks[0].shape, *op.optional_sizes]


def _has_sizes(op: type[Problem], sizes: Any) -> bool:
    return isinstance(sizes, Mapping) and set(sizes) <= set(_size_names(op))


def shaped_case(op: type[Problem], sizes: Mapping[str, int]) -> Case:
    """The op's first benchmark, with these sizes in place of its own."""
    shape = op.benchmarks[0].shape | {
        name: checks.integer(f"the size {name}", size, 1) for name, size in sizes.items()
    }
    if "k" in shape and "k" not in sizes:
        shape["k"] = min(shape["k"], shape["n"])
    return replace(op.benchmarks[0], shape=shape, target=None)
