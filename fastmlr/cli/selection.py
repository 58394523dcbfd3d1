"""Which ops, cases, back end and function `check` and `bench` are to run."""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated

import torch
import typer

from fastmlr._core import checks
from fastmlr.cli.options import parse_device
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, Function, Problem
from fastmlr.terminal import say
from fastmlr.testing._ops import DTYPES, OPS, shaped_case, size_names

Ops = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help=", ".join(OPS))]
Backend = Annotated[str | None, typer.Option(help=", ".join(routing.BACKENDS))]
Dtype = Annotated[str | None, typer.Option(help=", ".join(DTYPES))]
Shape = Annotated[str | None, typer.Option(metavar="n=4096,m=64", help="Run this shape alone.")]
With = Annotated[
    str | None,
    typer.Option(
        "--with",
        metavar="MODULE:FUNCTION",
        help="Your own function for the op. MODULE may be a .py file.",
    ),
]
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


def select_function(
    text: str | None, ops: list[str] | None, device: torch.device
) -> Function | None:
    """Imports what --with names, looking in the working folder first, as `python -m` does."""
    if text is None:
        return None
    if len(set(ops or [])) != 1:
        raise ValueError(f"--with needs the one OP that it computes: {', '.join(OPS)}")
    module, colon, name = text.rpartition(":")
    if not (module and colon and name):
        raise ValueError(f"--with must be like my_kernels:stress, got {text!r}")
    folder = Path()
    if module.endswith(".py"):
        folder, module = Path(module).parent, Path(module).stem
    sys.path.insert(0, str(folder.resolve()))
    try:
        function = functools.reduce(getattr, name.split("."), _import(module, device))
    except Exception as error:  # a user's module may raise anything
        raise ImportError(f"--with cannot load {text}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise TypeError(f"--with must name a function, got a {type(function).__name__}")
    return function


def _import(module: str, device: torch.device) -> ModuleType:
    """On the CPU, a module's Triton kernels run only if they are defined for the interpreter."""
    if device.type != "cpu" or "triton" in sys.modules or "TRITON_INTERPRET" in os.environ:
        return importlib.import_module(module)
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        return importlib.import_module(module)
    finally:
        if "triton" not in sys.modules:
            del os.environ["TRITON_INTERPRET"]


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
    fitting = [op for op in ops if set(sizes) <= set(size_names(op))]
    if not fitting or (named and fitting != ops):
        listing = "; ".join(f"{op.op} has {', '.join(size_names(op))}" for op in ops)
        raise ValueError(f"--shape must name an op's sizes ({listing}), got {text!r}")
    return [(op, shaped_case(op, sizes)) for op in fitting]
