import torch
import typer

from fastmlr.cli import options, selection
from fastmlr.store import prove_writable, write_json
from fastmlr.terminal import progress_bar, say
from fastmlr.testing import CheckReport, _check, _hardware, _subjects
from fastmlr.testing._ops import find_dtype

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check(
    ops: selection.Ops = None,
    device: options.Device = None,
    backend: selection.Backend = None,
    dtype: selection.Dtype = None,
    shape: selection.Shape = None,
    json: selection.Json = None,
    with_: selection.With = None,
) -> None:
    """Compare values and gradients with float64: every back end's, or your own function's.

    Without --dtype, the back ends run in float32 and both half types, and your function in float32.
    Exits with 1 on a mismatch.
    """
    chosen = selection.select_ops(ops, backend)
    place = selection.select_device(device, backend)
    function = selection.select_function(with_, ops, place)
    dtypes: tuple[torch.dtype, ...] = _KERNEL_DTYPES[:1] if function else _KERNEL_DTYPES
    if dtype:
        dtypes = (find_dtype(dtype, "--dtype"),)
    if shape:
        cases = {op: [case] for op, case in selection.shaped_cases(shape, chosen, bool(ops))}
    else:
        cases = {op: op.checks for op in chosen}
    brief = backend == "triton" and place.type == "cpu" and not (dtype or shape or function)
    if brief:
        say("That is slow, so each half type gets one case of each op; --dtype runs them all.")
    jobs = [
        (op, case, subject, place, precision)
        for op in cases
        for subject in (
            [_subjects.users(function)]
            if function
            else _subjects.built_in(op, place, dtypes[0], backend)
        )
        for precision in dtypes
        for case in (cases[op][1:2] if brief and precision != torch.float32 else cases[op])
    ]
    if json:
        prove_writable(json.parent)
    with progress_bar(transient=True) as bar:
        report = CheckReport([_check.run(*job) for job in bar.track(jobs, description="checking")])

    say(f"On {place}:\n{report}")
    if json:
        results = [verdict.record() for verdict in report.results]
        write_json(json, {"hardware": _hardware.describe(place), "results": results})
    if not report.passed:
        raise typer.Exit(1)
