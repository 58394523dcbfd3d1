"""Measures a card's crossovers and launch settings, and writes them as routing reads them."""

import math
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources, PTXASError

from fastmlr.ops._runtime import gpu_settings, routing
from fastmlr.ops._runtime.cases import tolerance
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.store import write_json
from fastmlr.testing._timing import capture, time_interleaved

ENOUGH_GAIN = 0.03  # a setting that gains less may have been lucky
SELECTING = ("finish_prior", "finish_search")
PIPELINED = ("cosine_tiles", "packed_tiles", "in_place_tiles", "dense_product", "sampled_logits")


def jobs(ops, device, path):
    """Named jobs. Each gives a row of the report, and rewrites the table at `path`."""
    table = gpu_settings.TUNED.setdefault(gpu_settings.properties(device).architecture, {})
    for op in ops:
        for name in op.ladders:
            yield f"{op.op}: {name}", partial(saving, path, tune_crossover, op, name, device, table)
    tuned = set()
    for op in ops:
        if op.gpu_backend == "triton":
            for kernel, problems in launched_by(op, device).items():
                if kernel not in tuned:
                    tuned.add(kernel)
                    yield kernel, partial(saving, path, tune_launch, kernel, problems, table)


def saving(path, tune, *arguments):
    row = tune(*arguments)
    write_json(path, gpu_settings.TUNED)  # in one step, so that a kill cannot lose it
    return row


def checked_step(problem):
    """Nothing is timed that is not right."""
    form = problem.ours(problem.gpu_backend)
    error = max(problem.errors(form).values())
    if not error <= tolerance(problem.dtype):
        raise RuntimeError(f"{problem.op} ({problem.case}) is {error:.1e} off float64")
    return partial(problem.step, form)


def medians(steps, device):
    timings = time_interleaved({name: [step] for name, step in steps.items()}, device, 0)
    return {name: timing.median for name, timing in timings.items()}


def on_route(route, work):
    with routing.forcing(route):
        return work()


def tune_crossover(op, name, device, table):
    """Routes are timed as an eager user meets them, with the cost of their launches."""
    ladder, seconds = op.ladders[name], {}
    rungs = ladder.rungs
    if device.type == "cpu":
        rungs = {min(rungs): tiny(op)}
    for value, case in rungs.items():
        problem = op(case, device)
        steps = {
            route: partial(on_route, route, on_route(route, partial(checked_step, problem)))
            for route in (ladder.below, ladder.above)
        }
        seconds[value] = list(medians(steps, device).values())
    reasoned = CROSSOVERS[op.op, op.gpu_backend][name]
    figure = crossover(seconds, reasoned)
    figures = table.setdefault("crossovers", {}).setdefault(op.op, {})
    figures.pop(name, None)
    if math.isfinite(figure):
        figures[name] = figure
    return {"op": op.op, "crossover": name, "routes": ladder[:2], "seconds": seconds}


def crossover(seconds, reasoned):
    """From each rung's seconds by the lower route and by the upper, the cut that loses the least.

    Where one route wins throughout, the reasoned figure stands as far as the rungs agree with it.
    """
    values = list(seconds)

    def loss(cut):
        return sum(math.log(seconds[x][place >= cut]) for place, x in enumerate(values))

    cut = min(range(len(values) + 1), key=loss)
    if cut == len(values):
        return max(reasoned, values[-1])
    if cut == 0:
        return min(reasoned, values[0] / 2)
    return float(f"{math.sqrt(values[cut - 1] * values[cut]):.3g}")


def tiny(op):
    return type(op.small)(dict.fromkeys(op.small.shape, 3))


def launched_by(op, device):
    """For each kernel, the op's benchmarks that launch it."""
    found = {}
    for case in op.benchmarks if device.type == "cuda" else [tiny(op)]:
        problem = op(case, device)
        form = problem.ours("triton")
        with mock.patch.object(gpu_settings, "launch_settings", return_value={}) as asked:
            problem.step(form)
        for kernel in dict.fromkeys(call.args[0] for call in asked.call_args_list):
            found.setdefault(kernel, []).append(problem)
    return found


def candidates(kernel):
    """The first leaves everything to the launcher."""
    choices = {
        "warps": {"score_entries": ()}.get(kernel, (1, 2, 4) if kernel in SELECTING else (4, 8)),
        "stages": (2, 3, 4) if kernel in PIPELINED else (),
        "registers": (128,) if kernel in PIPELINED else (64, 128),
    }
    return [{}, *({name: x} for name, values in choices.items() for x in values)]


def tune_launch(kernel, problems, table):
    """Whole steps are replayed as CUDA graphs, so that the launches' cost does not hide a gain."""
    launches, settings = table.setdefault("launches", {}), candidates(kernel)
    device, seconds = problems[0].device, [[] for _ in settings]
    try:
        for problem in problems:
            steps = {}
            for number, setting in enumerate(settings):
                launches[kernel] = setting
                with suppress(OutOfResources, PTXASError):  # too many stages, or too few registers
                    steps[number] = checked_step(problem)
            # Only now, as a check may replace the state to which an earlier graph would write.
            for number, step in steps.items() if device.type == "cuda" else ():
                launches[kernel] = settings[number]
                steps[number] = capture(step)
            timed = medians(steps, device)
            for number, times in enumerate(seconds):
                times.append(timed.get(number))
    finally:
        launches.pop(kernel, None)
    if best := best_setting(seconds):
        launches[kernel] = settings[best]
    torch.cuda.empty_cache()
    cases = [f"{problem.op} {problem.case}" for problem in problems]
    return {"kernel": kernel, "cases": cases, "settings": settings, "seconds": seconds}


def best_setting(seconds):
    """The number of the one that gains enough in the geometric mean and loses nowhere, or 0."""
    gains = {}
    for number, times in enumerate(seconds):
        if None not in times:
            ratios = [usual / x for usual, x in zip(seconds[0], times, strict=True)]
            if min(ratios) > 1 - ENOUGH_GAIN:
                gains[number] = math.prod(ratios) ** (1 / len(ratios))
    best = max(gains, key=gains.get)
    return best if gains[best] > 1 + ENOUGH_GAIN else 0
