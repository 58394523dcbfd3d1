"""The training loop: one run of the network, and the search over λ."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from joblib import Parallel, delayed, effective_n_jobs
from scipy import sparse

from fastmlr.dcspe._arrays import Matrix, split_known
from fastmlr.dcspe._batches import chunks
from fastmlr.dcspe._calibration import best_threshold, calibrate
from fastmlr.dcspe._decoding import Decoder, full_precision
from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._loss import DCSPELoss
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._settings import Settings
from fastmlr.dcspe._step import Step

_WARM_UP = 0.1  # of the steps
_FINISH = 0.25  # of the epochs: the last ones, which also train on the held-out rows
_MOST_HELD_OUT, _FEWEST_HELD_OUT = 5000, 5
_STEPS_BETWEEN_CHECKS = 20  # at least; an epoch of a small set is a step or two
_IMPORTING_PROCESS = os.getpid()

History = list[dict[str, float]]
Report = Callable[[int, int], None]  # takes the work done and the work planned


class DivergedError(ValueError):
    """The loss is no longer finite."""


@dataclass(frozen=True)
class Task:
    """Scaled features and `Targets.labels`, and how to train on them."""

    x: Matrix
    labels: sparse.csr_array
    settings: Settings
    seed: int
    device: torch.device

    def split(self, most: float = math.inf) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on, and those held out: none, if they would be too few to judge by."""
        order = np.random.default_rng(self.seed).permutation(self.x.shape[0])
        count = int(min(self.settings.validation_fraction * len(order), most))
        count *= count >= _FEWEST_HELD_OUT
        return np.sort(order[count:]), np.sort(order[:count])

    def subset(self, rows: np.ndarray) -> "Task":
        return replace(self, x=self.x[rows], labels=self.labels[rows])

    def geometry(self) -> LabelGeometry:
        if not self.settings.paper:
            return LabelGeometry()
        neighbours, margin = self.settings.n_neighbors, self.settings.margin
        return LabelGeometry(self.labels, n_neighbors=neighbours, margin=margin)


def search(task: Task, n_jobs: int | None, report: Report) -> dict[float, float]:
    """Each λ's Micro-F1 on held-out rows; NaN where its training diverged."""
    fitting, held_out = task.split()
    if not len(held_out):
        raise ValueError(
            f"the search over lam needs at least {_FEWEST_HELD_OUT} held-out rows, got "
            f"n_samples={task.x.shape[0]} and validation_fraction="
            f"{task.settings.validation_fraction}; pass one lam"
        )
    training, judging, lams = task.subset(fitting), task.subset(held_out), task.settings.lams
    geometry = training.geometry().to(task.device)
    jobs = [delayed(_judge)(training, judging, geometry, lam) for lam in lams]
    # A wave at a time shows progress on every back end; not all of them can stream results.
    scores: list[float] = []
    with Parallel(n_jobs, mmap_mode="c") as parallel:
        wave = effective_n_jobs(n_jobs)
        for first in range(0, len(jobs), wave):
            report(first, len(jobs))
            scores += parallel(jobs[first : first + wave])
    report(len(jobs), len(jobs))
    return dict(zip(lams, scores, strict=True))


def _judge(training: Task, judging: Task, geometry: LabelGeometry, lam: float) -> float:
    if os.getpid() != _IMPORTING_PROCESS:
        # A forked worker would wait for ever on OpenMP threads that only its parent has.
        torch.set_num_threads(1)
    try:
        decoder, _ = train(training, geometry, lam, lambda done, planned: None)
    except DivergedError:
        return math.nan
    positive, unknown = split_known(judging.labels)
    hits = guesses = 0
    for rows, predicted in decoder.decisions(judging.x):
        hits += positive[rows].multiply(predicted).sum()
        guesses += predicted.sum() - unknown[rows].multiply(predicted).sum()
    return float(2 * hits / max(guesses + positive.nnz, 1))


def train(
    task: Task, geometry: LabelGeometry, lam: float, report: Report
) -> tuple[Decoder, History]:
    """The paper's preset trains on all rows at a constant rate. The default warms up and then
    lowers its rate to 0; it keeps some rows out until they have chosen when to finish and how to
    decode, and then finishes on all.
    """
    with torch.inference_mode(False), torch.enable_grad(), full_precision(task.device):
        run = _Run(task, geometry.to(task.device), lam, report)
        everything, settings = np.arange(task.x.shape[0]), task.settings
        if settings.paper:
            for _ in range(run.epochs):
                run.epoch(everything, lambda progress: 1.0)
            return run.decoder(task), run.history
        return _train_with_held_out_rows(run, task, everything), run.history


def _train_with_held_out_rows(run: "_Run", task: Task, everything: np.ndarray) -> Decoder:
    settings, planned = task.settings, run.epochs
    fitting, held_out = task.split(_MOST_HELD_OUT)
    judging = task.subset(held_out)

    def rate(progress: float) -> float:
        return min(progress / planned / _WARM_UP, (1 - progress / planned) / (1 - _WARM_UP))

    every = -(-_STEPS_BETWEEN_CHECKS // run.steps_for(fitting))
    scores: list[float] = []
    for number in range(1, planned - int(_FINISH * planned) + 1):
        run.epoch(fitting, rate)
        if len(held_out) and number % every == 0:
            scores.append(run.judge_head(judging))
            if settings.patience and len(scores) - np.argmax(scores) > settings.patience:
                break
    share, threshold = settings.vote_share, settings.threshold
    if len(held_out):
        chosen = run.decoder(task.subset(fitting))
        chosen = calibrate(chosen, judging.x, judging.labels, share, threshold)
        share, threshold = chosen.vote_share, chosen.threshold
        del chosen

    done = len(run.history)
    run.epochs = min(planned, math.ceil(done / (1 - _FINISH)))
    for _ in range(run.epochs - done):
        run.epoch(everything, lambda at: rate(done) * (run.epochs - at) / (run.epochs - done))
    choices = {"vote_share": share, "threshold": threshold}
    return replace(run.decoder(task), **{k: v for k, v in choices.items() if v is not None})  # type: ignore[arg-type]


class _Run:
    """A network in training."""

    def __init__(self, task: Task, geometry: LabelGeometry, lam: float, report: Report) -> None:
        self._settings, self._device, self._report = task.settings, task.device, report
        settings, (n, n_labels) = task.settings, task.labels.shape
        self.epochs, self.history = settings.epochs_for(n), History()
        self._shuffler = np.random.default_rng([task.seed, 1])
        self._batch_size = min(settings.batch_size, n)
        self._network = DCSPENetwork(
            task.x.shape[1], n_labels, settings.n_components, hidden_size=settings.hidden_size,
            hidden_layers=settings.hidden_layers, dropout=settings.dropout,
            input_dropout=settings.input_dropout, paper=settings.paper,
            generator=torch.Generator(task.device).manual_seed(task.seed),
        )  # fmt: skip
        if self._network.head is not None:  # start from each label's frequency
            shares = torch.from_numpy((task.labels.sum(axis=0) + 0.5) / (n + 1))
            self._network.head.bias.detach().copy_(shares.logit())  # type: ignore[union-attr]
        loss = DCSPELoss(
            lam=lam, alpha=settings.alpha, stress_weight=settings.stress_weight,
            reduction="sum" if settings.paper else "mean", backend=settings.backend,
        )  # fmt: skip
        self._step = Step(
            self._network, geometry, loss, task.x, task.labels, self._batch_size,
            settings.weight_decay,
        )  # fmt: skip
        report(0, self.epochs)

    def steps_for(self, rows: np.ndarray) -> int:
        return -(-len(rows) // self._batch_size)

    def epoch(self, rows: np.ndarray, rate: Callable[[float], float]) -> None:
        """`rate` takes the epochs done so far, and gives a share of the peak learning rate."""
        done, steps = len(self.history), self.steps_for(rows)
        # The last batch is filled up from the first, so that all have one shape.
        order = np.resize(self._shuffler.permutation(rows), (steps, self._batch_size))
        self._network.train()
        self._step.total.zero_()
        for number, batch in enumerate(torch.from_numpy(order).to(self._device)):
            self._step(batch, self._settings.learning_rate * rate(done + (number + 0.5) / steps))
        self._network.eval()
        loss = float(self._step.total) / steps
        if not math.isfinite(loss):
            raise DivergedError(
                f"the loss became {loss} in epoch {done + 1}; lower learning_rate or lam"
            )
        self.history.append({"epoch": done + 1, "loss": loss})
        self._report(done + 1, self.epochs)

    def judge_head(self, judging: Task) -> float:
        def scores() -> Iterator[tuple[slice, np.ndarray]]:
            for rows, x in chunks(judging.x, self._device, judging.labels.shape[1]):
                with torch.no_grad():
                    probabilities = self._network(x)[1].sigmoid_().cpu().numpy()
                yield rows, probabilities

        f1 = self.history[-1]["held_out_micro_f1"] = best_threshold(scores(), judging.labels)[1]
        return f1

    def decoder(self, task: Task) -> Decoder:
        return Decoder.build(self._network, task.x, task.labels, self._settings.n_voters)
