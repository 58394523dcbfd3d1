from pathlib import Path
from typing import Annotated

import typer

from fastmlr.cli import options, selection
from fastmlr.terminal import say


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
    cases: selection.Cases = "*",
    quick: selection.Quick = False,
) -> None:
    """Time the ops, or your own function, against the fastest plain-PyTorch forms.

    Everything that is timed is checked first. Exits with 1 on a mismatch.
    """
    from fastmlr import testing

    place = selection.select_device(device, backend)
    function = selection.select_function(with_, ops, place)
    selection.check_outputs({"--json": json, "--plot": plot}, with_)
    report = testing.bench(
        ops or None, function, shape=selection.parse_shape(shape), device=place,
        dtype=dtype or "float32", compiled=compiled, seconds=seconds, cases=cases,
        quick=quick, backend=backend or "auto", routes=routes, progress=True,
    )  # fmt: skip
    say(report)
    if json:
        report.save(json)
    if plot:
        report.plot(plot)
    if not report.passed:
        raise typer.Exit(1)
