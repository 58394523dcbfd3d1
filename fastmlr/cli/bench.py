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

    `fastmlr bench step` times a wide output layer's whole training step, against the plain step
    and one that is sampled by hand. Its sizes are n, batch, d, negatives and positives.

    Everything that is timed is checked first. Exits with 1 on a mismatch.
    """
    from fastmlr import testing

    place = selection.select_device(device, backend)
    sizes, dtype = selection.parse_shape(shape), dtype or "float32"
    report: testing.BenchReport | testing.StepReport
    if "step" in (ops or []):
        others = ops != ["step"], backend != "auto", cases != "*", with_, compiled, routes, quick
        if any(others):
            raise ValueError(
                "step takes only --shape, --device, --dtype, --seconds, --json, --plot"
            )
        selection.check_outputs(json, plot)
        say("timing the step", stderr=True)
        report = testing.bench_step(shape=sizes, device=place, dtype=dtype, seconds=seconds)
    else:
        function = selection.select_function(with_, ops, place)
        selection.check_outputs(json, plot)
        report = testing.bench(
            ops or None, function, shape=sizes, device=place, dtype=dtype, compiled=compiled,
            seconds=seconds, cases=cases, quick=quick, backend=backend or "auto", routes=routes,
            progress=True,
        )  # fmt: skip
    say(report)
    if json:
        report.save(json)
    if plot:
        report.plot(plot)
    if isinstance(report, testing.BenchReport) and not report.passed:
        raise typer.Exit(1)
