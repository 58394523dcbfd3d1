"""`bench`, and its report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from fastmlr import terminal
from fastmlr._core import checks
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, Function, Problem
from fastmlr.testing import _hardware
from fastmlr.testing._check import CheckReport, check, write_json
from fastmlr.testing._measure import Measurement, MismatchError, SkippedError, measure
from fastmlr.testing._ops import find_dtype, find_ops, matching, shaped_case
from fastmlr.testing._timing import Timing


@dataclass(frozen=True, repr=False)
class BenchReport:
    """What `bench` measured. It prints as a table.

    Args:
        results: One for each shape. Its `yours`, its `ours` and each of its `torch_forms` have a
            `median` in seconds and a `spread`; `best_torch` names the fastest of those forms.
        hardware: The processor or the GPU, and the versions.
        hard_cases: What `check` says of your function, if you gave one.
        skipped: The name of each shape that your function does not compute, with the reason.

    Example:
        >>> import fastmlr
        >>> report = fastmlr.testing.bench("dcca_penalty", shape={"n": 8, "m": 4}, seconds=0)
        >>> report.results[0].best_torch
        'literal'
        >>> report.save("times.json")
    """

    results: list[Measurement]
    hardware: dict[str, Any]
    hard_cases: CheckReport | None = None
    skipped: Sequence[tuple[str, str]] = ()

    @property
    def passed(self) -> bool:
        """Whether your function passed the hard cases too. It did pass at each timed shape."""
        return self.hard_cases is None or self.hard_cases.passed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every figure as JSON, in seconds.

        Args:
            path: The file. Its folder is made if need be.
        """
        content = {"hardware": self.hardware, "results": [row.record() for row in self.results]}
        if self.hard_cases is not None:
            content["hard_cases"] = [verdict.record() for verdict in self.hard_cases.results]
            content["skipped"] = dict(self.skipped)
        write_json(path, content)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the speed-ups over best torch as a bar chart.

        Args:
            path: The image, in the format that its suffix names, such as .png or .svg.
        """
        from fastmlr.testing._chart import draw_speed_ups

        bars: dict[str, dict[str, float]] = {}
        for row in self.results:
            for name, timing in _contenders(row):
                if speed_up := row.speed_up(row.best_torch, timing):
                    bars.setdefault(name, {})[f"{row.op}  {row.case}"] = speed_up
        draw_speed_ups(bars, Path(path))

    def __repr__(self) -> str:
        compiled = any(name.endswith("compiled") for x in self.results for name in x.torch_forms)
        rival = "best torch" if compiled else "best eager"
        columns = ["op", "case", "by", "ms", f"over {rival}", "over literal", "of roofline"]
        table = terminal.table(columns, (x for row in self.results for x in _lines(row)), 3)
        notes = [f"{x.op} {x.case}: {'; '.join(_notes(x))}" for x in self.results if _notes(x)]
        if not compiled:
            notes.append("The rivals ran eagerly; --compile, or compiled=True, adds torch.compile.")
        if self.hard_cases is not None:
            failures = self.hard_cases.failures
            notes += [f"MISMATCH on the hard case {x.case}: {x.cause}" for x in failures]
            notes += [f"Skipped {name}: {reason}" for name, reason in self.skipped]
            notes += [f"Skipped the hard case {x.case}: {x.cause}" for x in self.hard_cases.skipped]
        facts = ", ".join(f"{name}: {value}" for name, value in self.hardware.items())
        return "\n".join([terminal.plain(facts), table, *map(terminal.plain, notes)])


def bench(
    op: str | Sequence[str] | None = None,
    function: Function | None = None,
    *,
    shape: Mapping[str, int] | Literal["everyday"] | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = torch.float32,
    compiled: bool = False,
    seconds: float = 1,
    cases: str | Sequence[str] = "*",
    quick: bool = False,
    backend: str = "auto",
    routes: bool = False,
    progress: bool = False,
) -> BenchReport:
    """Times a function beside fastmlr's own and the fastest plain PyTorch, gradients included.

    Each is first compared with float64 at the shape to be timed. A wrong rival is left out, and
    named. Your function also takes `check`'s hard cases, and the report lists those it fails.

    A rival that misses the limit is still timed, with its error shown, unless it is over 10% off.
    On a GPU, steps rotate through copies of the inputs so that these do not sit in L2, and steps
    under 5 ms are also timed as CUDA graphs, yours excepted.

    Args:
        op: The op's name, such as "smacof_stress". Without a function, also several, or all.
        function: Has the op's signature, less `backend`. By default only fastmlr's is timed.
            Where it skips a case, as in `check`, the same sizes are tried with plain inputs.
        shape: Sizes such as {"n": 200, "m": 64}, or "everyday" for a modest size. By default, each
            of the op's benchmark shapes.
        device: Where the inputs are made.
        dtype: Of the inputs: float32, float16, bfloat16 or float64.
        compiled: Also times the rivals under `torch.compile`, which is slow to start.
        seconds: Spent on timing each shape. At least five rounds are run.
        cases: Chooses among the benchmark shapes and the hard cases by name, as in `check`.
        quick: Leaves the long cases out of the hard ones.
        backend: That of fastmlr's own function.
        routes: Also times each of that back end's routes by itself.
        progress: Prints a line as each shape starts.

    Returns:
        A `BenchReport`, which prints as a table, and can `save` JSON and `plot` a chart.

    Raises:
        MismatchError: If your function is wrong at a shape that was to be timed, or skips all.

    Example:
        >>> import fastmlr
        >>> mine = fastmlr.reference.dcca_penalty
        >>> sizes = {"n": 8, "m": 4}
        >>> report = fastmlr.testing.bench("dcca_penalty", mine, shape=sizes, seconds=0, quick=True)
        >>> report.passed, report.results[0].yours.median > 0
        (True, True)
    """
    ops = find_ops(op, function, backend, None if shape == "everyday" else shape)
    place, dtype = checks.device("device", device), find_dtype(dtype)
    seconds = checks.number("seconds", seconds, low=0)
    if backend == "triton" and routing.interpreting():
        raise ValueError("the interpreter's times say nothing about a GPU; use fastmlr check")
    if shape is None:
        chosen = matching([(x, case) for x in ops for case in x.benchmarks], cases)
    else:
        chosen = [(x, x.usual if isinstance(shape, str) else shaped_case(x, shape)) for x in ops]

    settings: dict[str, Any] = {"compiled": compiled, "each_route": routes, "seconds": seconds}
    timed = partial(measure, device=place, dtype=dtype, backend=backend, function=function)
    results, skipped = [], {}
    for number, (kind, given) in enumerate(chosen, start=1):
        if progress:  # a line and not a live bar, whose thread would disturb the timing
            terminal.say(f"timing {number}/{len(chosen)}: {kind.op} {given}", stderr=True)
        for case in _with_plain_form(kind, given):
            try:
                results.append(timed(kind, case, **settings))
                break
            except SkippedError as reason:
                skipped[kind.name_of(case)] = str(reason)
    if not results:
        listing = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
        raise MismatchError(f"nothing was timed, as the function skipped every case ({listing})")
    hard_cases = None
    if function is not None:
        hard_cases = check(op, function, device=place, dtype=dtype, cases=cases, quick=quick)
    return BenchReport(results, _hardware.describe(place), hard_cases, list(skipped.items()))


def _with_plain_form(op: type[Problem], case: Case) -> list[Case]:
    """The case, and then the same with no option but its variant, such as its loss."""
    plain = Case(case.shape, case.data, tuple(x for x in case.options if x in op.variants))
    return [case] if plain == case else [case, plain]


def _contenders(row: Measurement) -> Iterator[tuple[str, Timing]]:
    if row.yours:
        yield str(row.function), row.yours
    yield "fastmlr", row.ours
    yield from ((f"route {name}", timing) for name, timing in row.routes.items())


def _lines(row: Measurement) -> Iterator[list[str]]:
    timed = list(_contenders(row))
    if row.best_torch and len(timed) > 1:
        timed.append((f"torch: {row.best_torch}", row.torch_forms[row.best_torch]))
    for place, (name, timing) in enumerate(timed):
        ratios = (
            format_ratio(row.speed_up(rival, timing)) for rival in (row.best_torch, "literal")
        )
        share = f"{row.roofline_seconds / timing.median:.0%}"
        heading = ["", ""] if place else [row.op, row.case]
        yield [*heading, name, f"{1000 * timing.median:.3f}", *ratios, share]


def _notes(row: Measurement) -> list[str]:
    notes = [f"fastmlr is {format_ratio(row.speed_up(peer))} over {peer}" for peer in row.peers]
    notes += [f"{name} is {error:.1e} off float64" for name, error in row.imprecise.items()]
    notes += [f"{name} was not timed: {reason}" for name, reason in row.not_timed.items()]
    if replayed := row.record()["speed_up_replayed"]:
        notes.append(f"fastmlr is {format_ratio(replayed)} as CUDA graphs")
    if row.yours and routing.interpreting():
        notes.append("Triton's interpreter is on, and its times say nothing about a GPU")
    return notes


def format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}×" if value >= 0.95 else f"{value:.2g}×"
