"""The default: a linear head beside the embedding, mixed with a vote of the nearest rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastmlr.dcspe._batches import chunks
from fastmlr.dcspe._calibration import best_threshold, calibrate
from fastmlr.dcspe._decoding import VoteDecoder
from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._methods.base import Method, embedding_loss, seeded_network
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._objective import ObjectiveWithHead
from fastmlr.dcspe._training import Run, Task

_DEFAULTS = {
    "lam": 5.0,
    "alpha": 0.05,
    "stress_weight": 50.0,
    "dropout": 0.5,
    "input_dropout": 0.3,
    "learning_rate": 5e-3,
    "weight_decay": 0.5,
    "validation_fraction": 0.1,
}
_WARM_UP = 0.1  # of the steps
_FINISH = 0.25  # of the epochs: the last ones, which also train on the held-out rows
_MOST_HELD_OUT = 5000
_STEPS_BETWEEN_CHECKS = 20  # at least; an epoch of a small set is a step or two


class Default(Method):
    defaults = _DEFAULTS
    usual_epochs = 12, 20
    masks_unknown_labels = True
    decoder = VoteDecoder

    def geometry(self, task: Task) -> LabelGeometry:
        return LabelGeometry()

    def network(self, task: Task) -> DCSPENetwork:
        """The head starts from each label's frequency."""
        network = seeded_network(task, paper=False)
        if task.weights is None:
            counts, rows = task.labels.sum(axis=0), task.labels.shape[0]
        else:
            counts, rows = task.weights @ task.labels, task.weights.sum()
        shares = torch.from_numpy((counts + 0.5) / (rows + 1))
        network.get_parameter("head.bias").detach().copy_(shares.logit())
        return network

    def objective(self, task: Task, geometry: LabelGeometry, lam: float) -> ObjectiveWithHead:
        has_unknown = bool((task.labels.data != 1).any())
        return ObjectiveWithHead(geometry, embedding_loss(task, lam, "mean"), has_unknown)

    def train(self, run: Run) -> VoteDecoder:
        """The rate warms up and then falls to 0. Some rows are kept out until they have chosen
        when to finish and how to decode, and the last epochs then train on all.
        """
        task, settings, planned = run.task, run.task.settings, run.epochs
        fitting, held_out = task.split(_MOST_HELD_OUT)
        judging = task.subset(held_out)

        def rate(progress: float) -> float:
            return min(progress / planned / _WARM_UP, (1 - progress / planned) / (1 - _WARM_UP))

        every = -(-_STEPS_BETWEEN_CHECKS // run.steps_for(fitting))
        scores: list[float] = []
        for number in range(1, planned - int(_FINISH * planned) + 1):
            run.epoch(fitting, rate)
            if len(held_out) and number % every == 0:
                scores.append(_micro_f1_of_head(run.network, judging))
                run.history[-1]["held_out_micro_f1"] = scores[-1]
                if settings.patience and len(scores) - np.argmax(scores) > settings.patience:
                    break
        choices = _choose_decoding(run, fitting, judging)

        done = len(run.history)
        run.epochs = min(planned, math.ceil(done / (1 - _FINISH)))
        for _ in range(run.epochs - done):
            run.epoch(task.rows, lambda at: rate(done) * (run.epochs - at) / (run.epochs - done))
        return replace(_decoder(run.network, task), **choices)


def _decoder(network: DCSPENetwork, voters: Task) -> VoteDecoder:
    return VoteDecoder.build(
        network, voters.x, voters.labels, voters.settings.n_voters, voters.weights
    )


def _choose_decoding(run: Run, fitting: np.ndarray, judging: Task) -> dict[str, Any]:
    """The vote's share and the threshold: the user's, or else what held-out rows choose."""
    share, threshold = judging.settings.vote_share, judging.settings.threshold
    if len(judging.rows):
        decoder = _decoder(run.network, run.task.subset(fitting))
        decoder = calibrate(decoder, judging.x, judging.labels, share, threshold, judging.weights)
        share, threshold = decoder.vote_share, decoder.threshold
    choices = {"vote_share": share, "threshold": threshold}
    return {name: value for name, value in choices.items() if value is not None}


def _micro_f1_of_head(network: DCSPENetwork, judging: Task) -> float:
    def scores() -> Iterator[tuple[slice, np.ndarray]]:
        for rows, x in chunks(judging.x, judging.device, judging.labels.shape[1]):
            with torch.no_grad():
                probabilities = network(x)[1].sigmoid_().cpu().numpy()
            yield rows, probabilities

    return best_threshold(scores(), judging.labels, judging.weights)[1]
