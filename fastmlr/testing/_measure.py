"""Times one case against its rivals, once each of them has been checked on it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, Form, Function, Peer, Problem
from fastmlr.testing import _hardware, _subjects
from fastmlr.testing._check import Verdict, judge, recording_gradients, run
from fastmlr.testing._ops import dtype_name
from fastmlr.testing._subjects import Subject
from fastmlr.testing._timing import Step, Timing, capture, time_interleaved

_MOST_COPIES = 8
_REPLAY_BELOW = 5e-3  # seconds; a shorter GPU step may be mostly the cost of launching it
# A rival may miss our tolerance and still be what people use. Past this error it is simply wrong.
_WRONG_RIVAL = 0.1
_OURS, _YOURS = "ours", "yours"


class MismatchError(RuntimeError):
    """A function that was to be timed disagrees with float64.

    Example:
        >>> import fastmlr
        >>> try:
        ...     fastmlr.testing.bench("dcca_penalty", lambda p, e, alpha: p.sum())
        ... except fastmlr.testing.MismatchError:
        ...     print("not timed")
        not timed
    """


class SkippedError(Exception):
    """A function that was to be timed does not compute that case."""


@dataclass(frozen=True)
class Measurement:
    op: str
    case: str
    dtype: str
    backend: str
    target: float | None
    error: float  # fastmlr's, against float64
    ours: Timing
    function: str | None  # the name of the user's
    yours: Timing | None
    routes: dict[str, Timing]
    torch_forms: dict[str, Timing]
    peers: dict[str, Timing]
    imprecise: dict[str, float]  # rivals that were timed although they miss the tolerance
    not_timed: dict[str, str]  # rivals, with the reason
    replayed: dict[str, Timing]  # as CUDA graphs
    roofline_seconds: float
    peak_gpu_bytes: int | None

    @property
    def best_torch(self) -> str | None:
        return min(self.torch_forms, key=lambda name: self.torch_forms[name].median, default=None)

    def speed_up(self, rival: str | None, of: Timing | None = None) -> float | None:
        """Of fastmlr's own function by default."""
        timing = (self.torch_forms | self.peers).get(rival or "")
        return timing.median / (of or self.ours).median if timing else None

    def record(self) -> dict[str, Any]:
        replays = [x.median for name, x in self.replayed.items() if name in self.torch_forms]
        return asdict(self) | {
            "best_torch": self.best_torch,
            "speed_up": self.speed_up(self.best_torch),
            "your_speed_up": self.yours and self.speed_up(self.best_torch, self.yours),
            "speed_up_replayed": min(replays) / self.replayed[_OURS].median if replays else None,
            "roofline_share": self.roofline_seconds / self.ours.median,
            "your_roofline_share": self.yours and self.roofline_seconds / self.yours.median,
        }


def measure(
    op: type[Problem],
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    backend: str = "auto",
    *,
    function: Function | None = None,
    compiled: bool = False,
    each_route: bool = False,
    seconds: float = 1,
) -> Measurement:
    """`function` is a user's. `compiled` adds each plain-PyTorch form under torch.compile."""
    kernels = _subjects.kernel_backend(op, device, dtype) if backend == "auto" else backend
    # On a GPU, `auto` would hide a wrong kernel behind the reference.
    subjects = {_OURS: Subject(kernels if kernels and device.type == "cuda" else backend)}
    if function is not None:
        subjects = {_YOURS: _subjects.users(function)} | subjects
    if each_route:
        subjects |= {f"route {x.route}": x for x in _subjects.routes(op, kernels)}

    with recording_gradients(device):
        problem = op(case, device, dtype)
        checked = {name: _checked_form(problem, subject) for name, subject in subjects.items()}
        torch_forms, peers = _torch_forms(problem, compiled), problem.peers()
        rivals, imprecise, not_timed = _checked_rivals(problem, torch_forms, peers)

        copies = _copies_past_cache(problem)
        steps: dict[str, list[Step]] = {
            name: [partial(problem.step, form, inputs) for inputs in copies]
            for name, form in ({name: x[0] for name, x in checked.items()} | rivals).items()
        }
        for name, subject in subjects.items():
            if subject.route:
                steps[name] = [partial(_on_route, subject.route, step) for step in steps[name]]
        timings = time_interleaved(steps, device, seconds, other_libraries=peers)

        replayed, peak_gpu_bytes = {}, None
        if device.type == "cuda":
            peak_gpu_bytes = _peak_gpu_bytes(problem, checked[_OURS][0])
            if op.in_step and timings[_OURS].median < _REPLAY_BELOW:
                # A user's function need not be safe to capture.
                names = [name for name in steps if name not in (_YOURS, *op.eager_only)]
                replayed = time_replays({name: steps[name] for name in names}, device, seconds / 2)
        roofline = _hardware.roofline(device, dtype)
    return Measurement(
        op=op.op,
        case=str(case),
        dtype=dtype_name(dtype),
        backend=backend,
        target=case.target if device.type == "cpu" and dtype == torch.float32 else None,
        error=checked[_OURS][1].worst,
        ours=timings[_OURS],
        function=None if function is None else str(subjects[_YOURS]),
        yours=timings.get(_YOURS),
        routes={x.route: timings[name] for name, x in subjects.items() if x.route},
        torch_forms={name: timings[name] for name in torch_forms if name in timings},
        peers={name: timings[name] for name in peers if name in timings},
        imprecise=imprecise,
        not_timed=not_timed,
        replayed=replayed,
        roofline_seconds=roofline.shortest_time(problem.flops(), problem.bytes()),
        peak_gpu_bytes=peak_gpu_bytes,
    )


def _checked_form(problem: Problem, subject: Subject) -> tuple[Form, Verdict]:
    form, verdict = run(problem, subject)
    if verdict.skipped:
        raise SkippedError(verdict.cause)
    if not verdict.passed:
        raise MismatchError(
            f"{problem.op} ({problem.case}) by {subject} was not timed: {verdict.cause}"
        )
    return form, verdict


def _torch_forms(problem: Problem, compiled: bool) -> dict[str, Form]:
    forms = problem.rivals()
    if not compiled:
        return forms
    torch.compiler.reset()
    return forms | {
        f"{name}, compiled": torch.compile(form, dynamic=False)
        for name, form in forms.items()
        if name not in problem.eager_only
    }


def _checked_rivals(
    problem: Problem, torch_forms: dict[str, Form], peers: dict[str, Peer]
) -> tuple[dict[str, Form], dict[str, float], dict[str, str]]:
    """Those to time, the errors of the imprecise among them, and why the others are left out."""
    rivals, imprecise, not_timed = {}, {}, {}
    for name, form in (torch_forms | {name: peer.form for name, peer in peers.items()}).items():
        judged = partial(_as_result, peers[name]) if name in peers else form
        verdict = judge(problem, judged, name, foreign=True)
        if verdict.fault or verdict.worst > _WRONG_RIVAL:
            not_timed[name] = verdict.cause
            continue
        rivals[name] = form
        if not verdict.passed:
            imprecise[name] = verdict.worst
    return rivals, imprecise, not_timed


def _as_result(peer: Peer, **inputs: torch.Tensor) -> Any:
    return peer.as_result(peer.form(**inputs))


def _on_route(route: str, step: Step) -> None:
    with routing.forcing(route):
        step()


def time_replays(
    steps: dict[str, list[Step]], device: torch.device, seconds: float
) -> dict[str, Timing]:
    graphs = {name: [capture(partial(_run_all, group))] for name, group in steps.items()}
    return {
        name: Timing(timing.median / len(steps[name]), timing.spread)
        for name, timing in time_interleaved(graphs, device, seconds).items()
    }


def _run_all(steps: list[Callable[[], object]]) -> None:
    for step in steps:
        step()


def _copies_past_cache(problem: Problem) -> list[dict[str, torch.Tensor]]:
    """On a GPU, steps rotate through copies of the inputs, so that these do not sit in L2."""
    count = 1
    if problem.device.type == "cuda":
        cache = torch.cuda.get_device_properties(problem.device).L2_cache_size
        count = min(_MOST_COPIES, math.ceil(2 * cache / problem.bytes()))
    return [problem.inputs] + [
        {
            name: x.detach().clone().requires_grad_(x.requires_grad)
            for name, x in problem.inputs.items()
        }
        for _ in range(count - 1)
    ]


def _peak_gpu_bytes(problem: Problem, form: Form) -> int:
    torch.cuda.reset_peak_memory_stats(problem.device)
    before = torch.cuda.memory_allocated(problem.device)
    problem.step(form)
    return torch.cuda.max_memory_allocated(problem.device) - before
