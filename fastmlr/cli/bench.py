from pathlib import Path
from typing import Annotated

import typer

from fastmlr import testing
from fastmlr.cli import options, selection
from fastmlr.ops._runtime import routing
from fastmlr.store import prove_writable
from fastmlr.terminal import say
from fastmlr.testing import _hardware
from fastmlr.testing._measure import measure
from fastmlr.testing._ops import find_dtype


def bench(
    ops: selection.Ops = None,
    device: options.Device = None,
    backend: selection.Backend = "auto",
    dtype: selection.Dtype = "float32",
    shape: selection.Shape = None,
    json: selection.Json = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the speed-ups into this image.")] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Also time the rivals under torch.compile (slow).")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent timing each row.")] = 1,
    with_: selection.With = None,
    routes: Annotated[
        bool, typer.Option("--routes", help="Also time each route by itself.")
    ] = False,
) -> None:
    """Time the ops, or your own function, against the fastest plain-PyTorch forms.

    Everything that is timed is checked first. Exits with 1 on a mismatch.
    """
    chosen = selection.select_ops(ops, backend)
    place = selection.select_device(device, backend)
    if backend == "triton" and routing.interpreting():
        raise ValueError("the interpreter's times say nothing about a GPU; use fastmlr check")
    function = selection.select_function(with_, ops, place)
    precision = find_dtype(dtype or "float32", "--dtype")
    if shape:
        cases = selection.shaped_cases(shape, chosen, bool(ops))
    else:
        cases = [(op, case) for op in chosen for case in op.benchmarks]
    for path in filter(None, (json, plot)):
        prove_writable(path.parent)

    rows = []
    for number, (op, case) in enumerate(cases, start=1):
        # A line and not a live bar, whose thread would disturb the timing.
        say(f"timing {number}/{len(cases)}: {op.op} {case}", stderr=True)
        rows.append(
            measure(
                op, case, place, precision, backend or "auto",
                function=function, compiled=compiled, each_route=routes, seconds=seconds,
            )
        )  # fmt: skip
    hard_cases = None
    if function is not None:
        hard_cases = testing.check(chosen[0].op, function, device=place, dtype=precision)
    report = testing.BenchReport(rows, _hardware.describe(place), hard_cases)
    say(report)
    if json:
        report.save(json)
    if plot:
        report.plot(plot)
    if not report.passed:
        raise typer.Exit(1)
