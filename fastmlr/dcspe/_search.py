"""The search over λ, on held-out rows."""

import math
import os

import torch
from joblib import Parallel, delayed, effective_n_jobs

from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._methods import Method
from fastmlr.dcspe._training import FEWEST_HELD_OUT, DivergedError, Report, Task
from fastmlr.models.evaluation import micro_f1

_IMPORTING_PROCESS = os.getpid()


def search(method: Method, task: Task, n_jobs: int | None, report: Report) -> dict[float, float]:
    """Each λ's Micro-F1 on held-out rows; NaN where its training diverged."""
    fitting, held_out = task.split()
    if not len(held_out):
        raise ValueError(
            f"the search over lam needs at least {FEWEST_HELD_OUT} held-out rows, got "
            f"n_samples={task.x.shape[0]} and validation_fraction="
            f"{task.settings.validation_fraction}; pass one lam"
        )
    training, judging, lams = task.subset(fitting), task.subset(held_out), task.settings.lam
    geometry = method.geometry(training).to(task.device)
    jobs = [delayed(_judge)(method, training, judging, geometry, lam) for lam in lams]
    # A wave at a time shows progress on every back end; not all of them can stream results.
    scores: list[float] = []
    with Parallel(n_jobs, mmap_mode="c") as parallel:
        wave = effective_n_jobs(n_jobs)
        for first in range(0, len(jobs), wave):
            report(first, len(jobs))
            scores += parallel(jobs[first : first + wave])
    report(len(jobs), len(jobs))
    return dict(zip(lams, scores, strict=True))


def _judge(
    method: Method, training: Task, judging: Task, geometry: LabelGeometry, lam: float
) -> float:
    if os.getpid() != _IMPORTING_PROCESS:
        # A forked worker would wait for ever on OpenMP threads that only its parent has.
        torch.set_num_threads(1)
    try:
        decoder, _ = method.fit(training, geometry, lam, lambda done, planned: None)
    except DivergedError:
        return math.nan
    return micro_f1(decoder.decisions(judging.x), judging.labels, judging.weights)
