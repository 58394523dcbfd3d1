"""Interleaved timing: rivals take turns, so that a drift in the machine's speed hits them alike."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

Step = Callable[[], object]
_SAMPLE_SECONDS = 0.01  # a sample repeats a short step for about this long
# A library's idle threads spin for a while after it returns, and would slow whatever runs next.
_PAUSE_SECONDS = 0.1  # follows each step that is longer than this, and each of another library
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200


@dataclass(frozen=True)
class Timing:
    median: float  # seconds per step
    spread: float  # the interquartile range, as a share of the median


def time_interleaved(
    variants: Mapping[str, Sequence[Step]],
    device: torch.device,
    seconds: float,
    other_libraries: Collection[str] = (),
) -> dict[str, Timing]:
    """Times all variants for about `seconds`. Each cycles through its own list of steps."""
    repeats, samples = {}, dict[str, list[float]]()
    for name, steps in variants.items():
        _sample(steps, 1, device)  # warms up
        repeats[name] = max(1, int(_SAMPLE_SECONDS / len(steps) / _sample(steps, 1, device)))
        samples[name] = []
    deadline = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, steps in variants.items():
            if repeats[name] > 1:  # a short step would pay for the caches that the last one left
                _sample(steps, 1, device)
            samples[name].append(_sample(steps, repeats[name], device))
            if samples[name][-1] > _PAUSE_SECONDS or name in other_libraries:
                time.sleep(_PAUSE_SECONDS)
    return {name: _summarise(values) for name, values in samples.items()}


def capture(step: Step) -> Step:
    """`step` as the replay of a CUDA graph, which leaves out the cost of launching from Python."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()

    def replay(_: Step = step) -> None:  # the graph reads tensors that only `step` may keep alive
        graph.replay()

    return replay


def _sample(steps: Sequence[Step], repeats: int, device: torch.device) -> float:
    """Seconds per step."""

    def run() -> None:
        for _ in range(repeats):
            for step in steps:
                step()

    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        run()
        end.record()
        end.synchronize()
        elapsed = start.elapsed_time(end) / 1000
    else:
        began = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        elapsed = time.perf_counter() - began
    return elapsed / (repeats * len(steps))


def _summarise(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4)
    return Timing(median, (high - low) / median)
