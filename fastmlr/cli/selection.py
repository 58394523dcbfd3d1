"""Which ops, cases, back end and dtype `check` and `bench` are to run."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from fastmlr._core import checks
from fastmlr._core.terminal import say
from fastmlr.backends import routing
from fastmlr.cli.options import parse_device
from fastmlr.validation import OPS
from fastmlr.validation.problem import Case, Problem

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

Ops = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help=", ".join(OPS))]
Backend = Annotated[str | None, typer.Option(help=", ".join(routing.BACKENDS))]
Dtype = Annotated[str | None, typer.Option(help=", ".join(DTYPES))]
Shape = Annotated[str | None, typer.Option(metavar="n=4096,m=64", help="Run this shape alone.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")]


def select_ops(names: list[str] | None, backend: str | None) -> list[type[Problem]]:
    """The named ops, or all that the back end serves."""
    if backend is not None:
        checks.choice("--backend", backend, routing.BACKENDS)
    for name in names or []:
        checks.choice("OP", name, tuple(OPS))
    if names:
        return [OPS[name] for name in dict.fromkeys(names)]
    return [
        op for op in OPS.values() if backend not in routing.INSTALLED or backend == op.gpu_backend
    ]


def select_device(name: str | None, backend: str | None) -> torch.device:
    """Also turns Triton's interpreter on, where its kernels are to run without a GPU."""
    device = parse_device(name or {"cpu": "cpu", "cuda": "cuda"}.get(backend or ""))
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    if backend == "triton" and device.type == "cpu":
        if "triton" in sys.modules and not routing.interpreting():
            raise ValueError("Triton is already imported; set TRITON_INTERPRET=1 before that")
        os.environ["TRITON_INTERPRET"] = "1"
        say("No GPU in use: the Triton kernels run on the CPU, in Triton's interpreter.")
    return device


def select_dtype(name: str) -> torch.dtype:
    checks.choice("--dtype", name, tuple(DTYPES))
    return DTYPES[name]


def shaped_cases(
    text: str, ops: list[type[Problem]], named: bool
) -> list[tuple[type[Problem], Case]]:
    """One case for each op that has all these sizes; its first benchmark supplies the others."""
    sizes = {}
    for part in text.split(","):
        name, _, size = (piece.strip() for piece in part.partition("="))
        if not size.isdecimal() or int(size) < 1:
            raise ValueError(f"--shape must be like n=4096,m=64 with sizes from 1, got {part!r}")
        sizes[name] = int(size)
    known = {op: [*op.benchmarks[0].shape, *op.optional_sizes] for op in ops}
    fitting = [op for op in ops if set(sizes) <= set(known[op])]
    if not fitting or (named and fitting != ops):
        listing = "; ".join(f"{op.op} has {', '.join(known[op])}" for op in ops)
        raise ValueError(f"--shape must name an op's sizes ({listing}), got {text!r}")
    cases = []
    for op in fitting:
        shape = op.benchmarks[0].shape | sizes
        if "k" in shape and "k" not in sizes:
            shape["k"] = min(shape["k"], shape["n"])
        cases.append((op, replace(op.benchmarks[0], shape=shape, target=None)))
    return cases
