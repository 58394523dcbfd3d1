"""Runs an op's hard cases, and compares values and gradients with float64."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import torch

from fastmlr import terminal
from fastmlr._core import checks
from fastmlr.ops._runtime.cases import Case, Form, Function, Problem
from fastmlr.testing import _subjects
from fastmlr.testing._ops import dtype_name, find_dtype, find_op, shaped_case
from fastmlr.testing._subjects import Subject


@dataclass(frozen=True)
class Verdict:
    op: str
    route: str  # the subject's name
    dtype: str
    case: str
    errors: dict[str, float]  # of the value and of each gradient
    tolerance: float
    fault: str | None = None  # a failure that is no matter of precision, such as an exception

    @property
    def worst(self) -> float:
        return max(self.errors.values(), default=math.inf)

    @property
    def passed(self) -> bool:
        return self.fault is None and self.worst <= self.tolerance

    @property
    def cause(self) -> str:
        """What failed, and by how much."""
        wrong = [
            f"{name} is {error:.1e} off (limit {self.tolerance:.0e})"
            if math.isfinite(error)
            else f"{name} is missing, invalid or of the wrong shape"
            for name, error in self.errors.items()
            if error > self.tolerance
        ]
        return "; ".join([self.fault, *wrong] if self.fault else wrong)

    def record(self) -> dict[str, Any]:
        errors = {name: x if math.isfinite(x) else None for name, x in self.errors.items()}
        return asdict(self) | {"errors": errors, "passed": self.passed}


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. It prints as a table, and is true only if every case passed.

    Args:
        results: One for each case, with its `case` by name, its `errors` (‖error‖ / ‖truth‖ for
            "value" and for each gradient), its `tolerance`, whether it `passed`, and if not the
            `cause`.

    Example:
        >>> import fastmlr
        >>> report = fastmlr.testing.check("dcca_penalty", lambda p, e, alpha: 1 / 0)
        >>> report.failures[0].case, report.failures[0].cause
        ('n=1,m=1', 'raised ZeroDivisionError: division by zero')
    """

    results: list[Verdict]

    @property
    def passed(self) -> bool:
        """Whether every case passed."""
        return not self.failures

    @property
    def failures(self) -> list[Verdict]:
        """The results that did not pass."""
        return [verdict for verdict in self.results if not verdict.passed]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        groups = [list(x) for _, x in groupby(self.results, lambda x: (x.op, x.route))]
        table = _by_case(self.results) if len(groups) == 1 else _by_subject(groups)
        lines = [
            f"MISMATCH {x.op}, {x.route}, {x.dtype}, {x.case}: {x.cause}" for x in self.failures
        ]
        lines.append(f"{len(self.results) - len(lines)} of {len(self.results)} checks passed.")
        return "\n".join([table, *map(terminal.plain, lines)])


def check(
    op: str,
    function: Function | None = None,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    shape: Mapping[str, int] | None = None,
) -> CheckReport:
    """Compares a function's values and gradients with float64, on an op's hard cases.

    The cases have odd sizes, batches, strided inputs, duplicates, tight clusters and large offsets.
    The limit on ‖error‖ / ‖truth‖ is 10⁻⁴ in float32, 10⁻² in the half types and 10⁻⁸ in float64. A
    function that raises, or changes an input, fails that case, and the others still run.

    Args:
        op: The op's name, such as "smacof_stress".
        function: Has the op's signature, less `backend`. By default, fastmlr's own kernels are
            checked.
        device: Where the inputs are made.
        dtype: Of the inputs: float32, float16, bfloat16 or float64.
        shape: Sizes such as {"n": 200, "m": 64}, to run in place of the hard cases.

    Returns:
        A `CheckReport`, which prints as a table. Its `passed` says whether all cases did.

    Example:
        >>> import fastmlr
        >>> def too_large(p, e, *, alpha):
        ...     return 1.01 * fastmlr.reference.dcca_penalty(p, e, alpha=alpha)
        >>> report = fastmlr.testing.check("dcca_penalty", too_large)
        >>> report.passed, round(report.failures[0].errors["d p"], 3)
        (False, 0.01)
    """
    problem, place, dtype = find_op(op), checks.device("device", device), find_dtype(dtype)
    if function is None:
        subjects = _subjects.built_in(problem, place, dtype, None)
    else:
        subjects = [_subjects.users(function)]
    cases = problem.checks if shape is None else [shaped_case(problem, shape)]
    return CheckReport([run(problem, case, x, place, dtype) for x in subjects for case in cases])


@contextmanager
def recording_gradients(device: torch.device) -> Iterator[None]:
    """Whatever mode the caller is in, and with `device` as the current one, which Triton needs."""
    index = device.index if device.type == "cuda" and device.index is not None else -1
    with torch.inference_mode(False), torch.enable_grad(), torch.cuda.device(index):
        yield


def run(
    op: type[Problem], case: Case, subject: Subject, device: torch.device, dtype: torch.dtype
) -> Verdict:
    with recording_gradients(device), subject.selected():
        problem = op(case, device, dtype)
        return judge(problem, subject.form(problem), str(subject), subject.function is not None)


def judge(problem: Problem, form: Form, name: str, foreign: bool) -> Verdict:
    """An exception from `foreign` code fails the case. One from fastmlr's own is passed on."""
    before = {key: x.detach().clone() for key, x in problem.inputs.items()}
    errors, fault = {}, None
    try:
        errors = problem.errors(form)
    except Exception as error:
        if not foreign:
            raise
        lines = str(error).strip().splitlines() or [""]
        fault = f"raised {type(error).__name__}: {lines[0]}".removesuffix(": ")
    for key, x in problem.inputs.items():
        if not torch.equal(x, before[key]):
            fault = fault or f"changed its input {key}"
    limit = problem.tolerance()
    return Verdict(
        problem.op, name, dtype_name(problem.dtype), str(problem.case), errors, limit, fault
    )


def _by_case(results: list[Verdict]) -> str:
    names = list(dict.fromkeys(name for x in results for name in x.errors))
    rows = (
        [
            x.case,
            x.dtype,
            *(f"{x.errors[name]:.1e}" if name in x.errors else "" for name in names),
            _result([x]),
        ]
        for x in results
    )
    title = terminal.plain(f"{results[0].op}, {results[0].route}: ‖error‖ / ‖truth‖")
    return f"{title}\n{terminal.table(['case', 'dtype', *names, 'result'], rows, text_columns=2)}"


def _by_subject(groups: list[list[Verdict]]) -> str:
    limits = {x.dtype: x.tolerance for group in groups for x in group}
    rows = []
    for group in groups:
        worst = (max(x.worst for x in group if x.dtype == dtype) for dtype in limits)
        cells = [f"{error:.1e}" for error in worst]
        rows.append([group[0].op, group[0].route, len(group), *cells, _result(group)])
    columns = ["op", "back end", "checks", *limits, "result"]
    listing = ", ".join(f"{limit:.0e} in {dtype}" for dtype, limit in limits.items())
    table = terminal.table(columns, rows, text_columns=2)
    return f"The worst ‖error‖ / ‖truth‖. The limit is {listing}.\n{table}"


def _result(verdicts: list[Verdict]) -> str:
    return "ok" if all(verdict.passed for verdict in verdicts) else "MISMATCH"
