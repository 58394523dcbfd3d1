"""`bench_step`, and its report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastmlr import terminal
from fastmlr._core import checks
from fastmlr.ops._runtime.cases import relative_error, tolerance
from fastmlr.testing import _hardware
from fastmlr.testing._benchmark import format_ratio
from fastmlr.testing._check import recording_gradients, write_json
from fastmlr.testing._measure import MismatchError, time_replays
from fastmlr.testing._ops import OPS, as_list, dtype_name, find_dtype
from fastmlr.testing._step import STEPS, Setting
from fastmlr.testing._subjects import kernel_backend
from fastmlr.testing._timing import Timing, time_interleaved

_SIZES = ("n", "batch", "d", "negatives", "positives")
_OURS, _CAPTURED = "fastmlr", "fastmlr, captured"
_MOST_LABELS_CHECKED = 20_000  # the reference needs a second layer, and its optimiser's state
_STEPS_IN_A_GRAPH = 16
_MEANINGS = {
    _OURS: "LinearLoss(negatives=...), {}",
    _CAPTURED: "the same, replayed as a CUDA graph",
    "unsampled": "LinearLoss on all labels, fused AdamW",
    "hand-sampled": "torch: a sample from a sparse Embedding, SparseAdam",
    "plain": "torch: nn.Linear on all labels, fused AdamW",
}


@dataclass(frozen=True, repr=False)
class StepReport:
    """What `bench_step` measured. It prints as a table.

    Args:
        setting: The sizes, the dtype and the optimiser.
        times: By each step's name, its `median` in seconds and its `spread`.
        hardware: The processor or the GPU, and the versions.

    Example:
        >>> import fastmlr
        >>> report = fastmlr.testing.bench_step(shape={"n": 500, "d": 8}, seconds=0)
        >>> report.setting["n"], report.speed_up("plain") > 0
        (500, True)
    """

    setting: dict[str, Any]
    times: dict[str, Timing]
    hardware: dict[str, Any]

    def speed_up(self, rival: str, of: str = _OURS) -> float:
        """How many times as fast one step is as another.

        Args:
            rival: The other's name, such as "plain".
            of: The one's name.
        """
        return self.times[rival].median / self.times[of].median

    def record(self) -> dict[str, Any]:
        """Every figure, as plain dicts and numbers."""
        return asdict(self) | {"speed_ups": {name: self.speed_up(name) for name in self.times}}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `record()` as JSON.

        Args:
            path: The file. Its folder is made if need be.
        """
        write_json(path, self.record())

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each step's speed-up over the last rival as a bar chart.

        Args:
            path: The image, in the format that its suffix names, such as .png or .svg.
        """
        from fastmlr.testing._chart import draw_speed_ups

        last = list(self.times)[-1]
        bars = {name: self.speed_up(last, name) for name in self.times}
        draw_speed_ups({"": bars}, Path(path), f"speed-up over the {last} step")

    def __repr__(self) -> str:
        rivals = [name for name in ("hand-sampled", "plain") if name in self.times]
        rows = (
            [
                name,
                _MEANINGS[name].format(self.setting["optimiser"]),
                f"{1000 * timing.median:.3f}",
                *(format_ratio(self.speed_up(rival, name)) for rival in rivals),
            ]
            for name, timing in self.times.items()
        )
        columns = ["step", "is", "ms", *(f"over {rival}" for rival in rivals)]
        facts = (
            ", ".join(f"{x}: {y}" for x, y in z.items()) for z in (self.hardware, self.setting)
        )
        return "\n".join([*map(terminal.plain, facts), terminal.table(columns, rows, 2)])


def bench_step(
    *,
    shape: Mapping[str, int] | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = torch.float32,
    optimiser: str = "RowAdam",
    rivals: Sequence[str] = ("hand-sampled", "plain"),
    seconds: float = 1,
) -> StepReport:
    """Times a wide output layer's whole sampled step: the loss, its gradients and the optimiser.

    Two steps are first compared with the reference's, on at most 20,000 labels. On a GPU the step
    is also timed as a CUDA graph.

    Args:
        shape: Any of "n" (100,000 labels), "batch" (256), "d" (256), "negatives" (1,024) and
            "positives" (5 a row).
        device: Where the layer is.
        dtype: Of the weights and the inputs: float32, bfloat16 or float64.
        optimiser: "RowAdam" or "RowAdagrad".
        rivals: Any of "hand-sampled" (the same estimate in plain PyTorch, with `SparseAdam`),
            "plain" (`nn.Linear` with fused AdamW) and "unsampled" (`LinearLoss` with that AdamW).
        seconds: Spent on timing. At least five rounds are run.

    Returns:
        A `StepReport`, which prints as a table, and can `save` JSON and `plot` a chart.

    Raises:
        MismatchError: If the step disagrees with the reference's.

    Example:
        >>> import fastmlr
        >>> list(fastmlr.testing.bench_step(shape={"n": 500, "d": 8}, seconds=0).times)
        ['fastmlr', 'hand-sampled', 'plain']
    """
    if not (shape is None or (isinstance(shape, Mapping) and set(shape) <= set(_SIZES))):
        raise ValueError(f"shape must be a dict of a step's sizes {_SIZES}, got {shape!r}")
    sizes: Any = {x: checks.integer(f"the size {x}", y, 1) for x, y in (shape or {}).items()}
    place, dtype = checks.device("device", device), find_dtype(dtype)
    # A mean's gradients vanish in float16 without a loss scale.
    checks.choice("dtype", dtype_name(dtype), ("float32", "bfloat16", "float64"))
    checks.choice("optimiser", optimiser, ("RowAdam", "RowAdagrad"))
    for name in as_list(rivals):
        checks.choice("each of rivals", name, tuple(STEPS)[1:])
    seconds = checks.number("seconds", seconds, low=0)
    # On a GPU, `auto` would hide a wrong kernel behind the reference.
    backend = kernel_backend(OPS["linear_loss"], place, dtype) or "auto"
    setting = Setting(**sizes, device=place, dtype=dtype, optimiser=optimiser, backend=backend)

    gpus = [place] if place.type == "cuda" else []
    with recording_gradients(place), torch.random.fork_rng(gpus):
        _compare_with_reference(setting, gpus)
        steps: Any = {name: [STEPS[name](setting)] for name in (_OURS, *as_list(rivals))}
        times = time_interleaved(steps, place, seconds)
        if gpus and backend != "auto":
            graph = {_CAPTURED: steps[_OURS] * _STEPS_IN_A_GRAPH}
            times = {_OURS: times[_OURS]} | time_replays(graph, place, seconds / 2) | times
    described = {name: getattr(setting, name) for name in _SIZES}
    described |= {"dtype": dtype_name(dtype), "optimiser": optimiser}
    return StepReport(described, times, _hardware.describe(place))


def _compare_with_reference(setting: Setting, gpus: list[torch.device]) -> None:
    def two_steps(backend: str) -> dict[str, Tensor]:
        n = min(setting.n, _MOST_LABELS_CHECKED)
        with torch.random.fork_rng(gpus):  # so that both draw the same labels
            step = STEPS[_OURS](replace(setting, n=n, backend=backend, rate=1e-2))
            loss = [step(), step()][1]
        assert step.hidden.grad is not None
        return {"loss": loss, "d hidden": step.hidden.grad, "weight": step.weight}

    ours, truth = two_steps(setting.backend), two_steps("reference")
    for name in truth:
        if not (error := relative_error(ours[name], truth[name].double())) <= tolerance(
            setting.dtype
        ):
            raise MismatchError(
                f"the step was not timed: {name} is {error:.1e} off the reference's"
            )
