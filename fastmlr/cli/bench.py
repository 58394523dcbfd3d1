from pathlib import Path
from typing import Annotated

import typer

from fastmlr._core.storage import write_json
from fastmlr._core.terminal import print_table, say
from fastmlr.backends import routing
from fastmlr.cli import options, selection
from fastmlr.validation import hardware
from fastmlr.validation.benchmark import Measurement, measure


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
) -> None:
    """Time the ops against the fastest plain-PyTorch forms. Each row is checked first."""
    chosen = selection.select_ops(ops, backend)
    place = selection.select_device(device, backend)
    if backend == "triton" and routing.interpreting():
        raise ValueError("the interpreter's times say nothing about a GPU; use fastmlr check")
    precision = selection.select_dtype(dtype or "float32")
    if shape:
        cases = selection.shaped_cases(shape, chosen, bool(ops))
    else:
        cases = [(op, case) for op in chosen for case in op.benchmarks]
    for path in filter(None, (json, plot)):
        path.parent.mkdir(parents=True, exist_ok=True)

    rows = []
    for number, (op, case) in enumerate(cases, start=1):
        # A line and not a live bar, whose thread would disturb the timing.
        say(f"timing {number}/{len(cases)}: {op.op} {case}", stderr=True)
        rows.append(measure(op, case, place, precision, backend or "auto", compiled, seconds))
    facts = hardware.describe(place)
    say(", ".join(f"{name}: {value}" for name, value in facts.items()))
    print_measurements(rows, compiled)
    if json:
        write_json(json, {"hardware": facts, "results": [row.record() for row in rows]})
    if plot:
        from fastmlr.validation.chart import draw_speed_ups

        draw_speed_ups([row.record() for row in rows], plot)


def print_measurements(rows: list[Measurement], compiled: bool) -> None:
    def ratio(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}×"

    rival = "best torch" if compiled else "best eager"
    print_table(
        ["op", "case", "ms", f"over {rival}", "over literal", "of roofline"],
        (
            [
                row.op,
                row.case,
                f"{1000 * row.ours.median:.3f}",
                ratio(row.speed_up(row.best_torch)),
                ratio(row.speed_up("literal")),
                f"{row.roofline_seconds / row.ours.median:.0%}",
            ]
            for row in rows
        ),
        text_columns=2,
    )
    for row in rows:
        notes = [f"{ratio(row.speed_up(peer))} over {peer}" for peer in row.peers]
        notes += [f"{name}: {reason}" for name, reason in row.not_timed.items()]
        if replayed := row.record()["speed_up_replayed"]:
            notes.append(f"{ratio(replayed)} as CUDA graphs")
        if notes:
            say(f"{row.op} {row.case}: {'; '.join(notes)}")
    if not compiled:
        say("The rivals ran eagerly. fastmlr bench --compile adds them under torch.compile.")
