import math
from dataclasses import asdict
from itertools import groupby

import torch
import typer

from fastmlr._core.storage import write_json
from fastmlr._core.terminal import print_table, progress_bar, say
from fastmlr.cli import options, selection
from fastmlr.validation import check as validation
from fastmlr.validation import hardware


def check(
    ops: selection.Ops = None,
    device: options.Device = None,
    backend: selection.Backend = None,
    dtype: selection.Dtype = None,
    shape: selection.Shape = None,
    json: selection.Json = None,
) -> None:
    """Compare every back end's values and gradients with float64. Exits with 1 on a mismatch."""
    chosen = selection.select_ops(ops, backend)
    place = selection.select_device(device, backend)
    dtypes = [selection.select_dtype(dtype)] if dtype else list(selection.DTYPES.values())
    if shape:
        cases = {op: [case] for op, case in selection.shaped_cases(shape, chosen, bool(ops))}
    else:
        cases = {op: op.checks for op in chosen}
    brief = backend == "triton" and place.type == "cpu" and not (dtype or shape)
    if brief:
        say("That is slow, so each half type gets one case of each op; --dtype runs them all.")
    jobs = [
        (op, case, route, place, precision)
        for op in cases
        for route in validation.routes(op, place, backend)
        for precision in dtypes
        for case in (cases[op][1:2] if brief and precision != torch.float32 else cases[op])
    ]
    with progress_bar(transient=True) as bar:
        verdicts = [validation.check(*job) for job in bar.track(jobs, description="checking")]

    _print_verdicts(verdicts, [validation.dtype_name(precision) for precision in dtypes])
    failures = [verdict for verdict in verdicts if not verdict.passed]
    for verdict in failures:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in verdict.errors.items())
        say(f"MISMATCH {verdict.op}, {verdict.route}, {verdict.dtype}, {verdict.case}: {errors}")
    say(f"{len(verdicts) - len(failures)} of {len(verdicts)} checks passed on {place}.")
    if json:
        results = [_record(verdict) for verdict in verdicts]
        write_json(json, {"hardware": hardware.describe(place), "results": results})
    if failures:
        raise typer.Exit(1)


def _print_verdicts(verdicts: list[validation.Verdict], dtypes: list[str]) -> None:
    rows = []
    for (op, route), members in groupby(verdicts, lambda verdict: (verdict.op, verdict.route)):
        group = list(members)
        worst = [
            max(verdict.worst for verdict in group if verdict.dtype == name) for name in dtypes
        ]
        result = "ok" if all(verdict.passed for verdict in group) else "MISMATCH"
        rows.append([op, route, len(group), *(f"{error:.1e}" for error in worst), result])
    say("The worst ‖error‖ / ‖truth‖. The limit is 1e-4 for float32 and 1e-2 for the half types.")
    print_table(["op", "back end", "checks", *dtypes, "result"], rows, text_columns=2)


def _record(verdict: validation.Verdict) -> dict[str, object]:
    errors = {
        name: error if math.isfinite(error) else None for name, error in verdict.errors.items()
    }
    return asdict(verdict) | {"errors": errors, "passed": verdict.passed}
