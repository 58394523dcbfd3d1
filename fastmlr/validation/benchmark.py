"""Times one case against its rivals, once it has passed its check."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from fastmlr.validation import hardware
from fastmlr.validation.check import dtype_name
from fastmlr.validation.problem import Case, Form, Problem, tolerance
from fastmlr.validation.timing import Step, Timing, capture, time_interleaved

_MOST_COPIES = 8
_REPLAY_BELOW = 1e-3  # seconds; a shorter GPU step is mostly the cost of launching it


class MismatchError(RuntimeError):
    """A kernel disagrees with float64."""


@dataclass(frozen=True)
class Measurement:
    op: str
    case: str
    dtype: str
    backend: str
    target: float | None
    error: float
    ours: Timing
    torch_forms: dict[str, Timing]
    peers: dict[str, Timing]
    not_timed: dict[str, str]  # rivals, with the reason
    replayed: dict[str, Timing]  # ours and the torch forms as CUDA graphs
    roofline_seconds: float
    peak_gpu_bytes: int | None

    @property
    def best_torch(self) -> str | None:
        return min(self.torch_forms, key=lambda name: self.torch_forms[name].median, default=None)

    def speed_up(self, rival: str | None) -> float | None:
        timing = (self.torch_forms | self.peers).get(rival or "")
        return timing.median / self.ours.median if timing else None

    def record(self) -> dict[str, Any]:
        replays = [timing.median for name, timing in self.replayed.items() if name != "ours"]
        return asdict(self) | {
            "best_torch": self.best_torch,
            "speed_up": self.speed_up(self.best_torch),
            "speed_up_replayed": min(replays) / self.replayed["ours"].median if replays else None,
            "roofline_share": self.roofline_seconds / self.ours.median,
        }


def measure(
    op: type[Problem],
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    backend: str = "auto",
    compiled: bool = False,
    seconds: float = 1,
) -> Measurement:
    """`compiled` adds each plain-PyTorch form under torch.compile."""
    problem = op(case, device, dtype)
    ours = problem.ours(backend)
    error = max(problem.errors(ours).values())
    if not error <= tolerance(dtype):
        raise MismatchError(
            f"{op.op} ({case}) is {error:.1e} off float64, past the limit of "
            f"{tolerance(dtype):.0e}, so it was not timed"
        )
    rivals, peers = problem.rivals(), problem.peers()
    if compiled:
        torch.compiler.reset()
        rivals |= {
            f"{name}, compiled": torch.compile(form, dynamic=False)
            for name, form in rivals.items()
            if name not in op.eager_only
        }

    copies = _copies_past_cache(problem)
    steps: dict[str, list[Step]] = {}
    not_timed = {}
    for name, form in ({"ours": ours} | rivals | peers).items():
        try:
            problem.step(form)
        except torch.OutOfMemoryError:
            if name == "ours":
                raise
            not_timed[name] = "out of memory"
        else:
            steps[name] = [partial(problem.step, form, inputs) for inputs in copies]
    timings = time_interleaved(steps, device, seconds)

    on_gpu = device.type == "cuda"
    replayed = {}
    if on_gpu and timings["ours"].median < _REPLAY_BELOW:
        graphs = {
            name: [capture(partial(_run_all, steps[name]))]
            for name in steps
            if name not in op.eager_only
        }
        replayed = {
            name: Timing(timing.median / len(copies), timing.spread)
            for name, timing in time_interleaved(graphs, device, seconds / 2).items()
        }
    return Measurement(
        op=op.op,
        case=str(case),
        dtype=dtype_name(dtype),
        backend=backend,
        target=case.target if device.type == "cpu" and dtype == torch.float32 else None,
        error=error,
        ours=timings["ours"],
        torch_forms={name: timings[name] for name in rivals if name in timings},
        peers={name: timings[name] for name in peers},
        not_timed=not_timed,
        replayed=replayed,
        roofline_seconds=hardware.roofline(device, dtype).shortest_time(
            problem.flops(), problem.bytes()
        ),
        peak_gpu_bytes=_peak_gpu_bytes(problem, ours) if on_gpu else None,
    )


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
