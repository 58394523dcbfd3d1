import typer

from fastmlr.cli import options, selection
from fastmlr.terminal import say


def check(
    ops: selection.Ops = None,
    device: options.Device = None,
    backend: selection.Backend = None,
    dtype: selection.Dtype = None,
    shape: selection.Shape = None,
    json: selection.Json = None,
    with_: selection.With = None,
    cases: selection.Cases = "*",
    quick: selection.Quick = False,
) -> None:
    """Compare values and gradients with float64: every back end's, or your own function's.

    Without --dtype, the back ends run in float32 and both half types, and your function in float32.
    Exits with 1 on a mismatch.
    """
    from fastmlr import testing

    place = selection.select_device(device, backend)
    function = selection.select_function(with_, ops, place)
    selection.check_outputs(json)
    report = testing.check(
        ops or None, function, device=place,
        dtype=dtype or ("float32" if function else ("float32", "float16", "bfloat16")),
        shape=selection.parse_shape(shape), cases=cases, quick=quick,
        backend=backend, progress=True,
    )  # fmt: skip
    say(f"On {place}:\n{report}")
    if json:
        report.save(json)
    if not report.passed:
        raise typer.Exit(1)
