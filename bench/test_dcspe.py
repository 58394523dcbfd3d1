"""DCSPE's training step and its whole fit, on delicious."""

from functools import partial

import numpy as np
import pytest
import torch
from dcspe_rivals import load, napkinxc_scores
from measuring import CPU
from torch import nn

import fastmlr
from fastmlr import metrics
from fastmlr.dcspe import DCSPELoss, DCSPENetwork, LabelGeometry
from fastmlr.dcspe._geometry import distinct_sets
from fastmlr.dcspe._objective import Objective
from fastmlr.dcspe._step import Step
from fastmlr.labels import LabelMatrix
from fastmlr.testing._timing import time_interleaved

BATCH, LAM, ALPHA, RATE = 200, 1e5, 0.5, 1e-3
OVER_EAGER_LOSS, OVER_LITERAL_STEP = 1.3, 3  # the least speed-ups of a step
OVER_NAPKINXC = 2  # the most time for a fit, in units of its time


def whitening(x):
    return (x.T @ x - torch.eye(x.shape[1])).square().sum()


def literal_loss(p, e, delta, weights):
    stress = (weights * (torch.cdist(e, e) - delta).square()).sum()
    return stress + LAM * ((p - e).square().sum() + ALPHA * (whitening(p) + whitening(e)))


def best_torch_loss(p, e, delta, weights):
    """With the smaller Gram matrices."""
    stress = (weights * (torch.cdist(e, e) - delta).square()).sum()
    gram_terms = whitening(p.T) + whitening(e.T) + 2 * (p.shape[1] - len(p))
    return stress + LAM * ((p - e).square().sum() + ALPHA * gram_terms)


def literal_step(x, y, geometry):
    """Dense inputs, Δ and W stored for all pairs of label sets, and torch's default AdamW."""
    features, labels, n_labels = torch.tensor(x.toarray()), torch.tensor(y.toarray()), y.shape[1]
    set_of_row = distinct_sets(y)[1]
    firsts = torch.tensor(np.unique(set_of_row, return_index=True)[1])
    delta, weights = geometry(labels[firsts], firsts)
    fp = nn.Sequential(nn.Linear(x.shape[1], 512), nn.LeakyReLU(), nn.Linear(512, n_labels))
    fe = nn.Sequential(nn.Linear(n_labels, n_labels), nn.LeakyReLU())
    optimiser = torch.optim.AdamW([*fp.parameters(), *fe.parameters()], RATE)

    def step(rows, _):
        sets = torch.from_numpy(set_of_row)[rows]
        pairs = sets[:, None], sets
        optimiser.zero_grad()
        literal_loss(fp(features[rows]), fe(labels[rows]), delta[pairs], weights[pairs]).backward()
        optimiser.step()

    return step


def our_step(x, y, geometry, loss):
    network = DCSPENetwork(x.shape[1], y.shape[1], y.shape[1], paper=True)
    return Step(
        network, Objective(geometry, loss), x, LabelMatrix.complete(y), BATCH, weight_decay=0.01
    )


def parts_of(step, rows):
    """Our step's stages, each on the results of the one before."""
    network, parameters = step._network, step._parameters
    geometry, embedding_loss = step._objective.geometry, step._objective.loss
    x, y = step._x(rows), step._labels(rows).positives
    pairs = geometry(y, rows)
    points = [z.detach().requires_grad_() for z in (network(x)[0], network.embed_labels(y))]

    def loss():
        return torch.autograd.grad(embedding_loss(*points, *pairs), points)

    def networks(upstream=loss()):  # noqa: B008
        return torch.autograd.grad((network(x)[0], network.embed_labels(y)), parameters, upstream)

    return {
        "batch, Δ and W": lambda: (step._x(rows), geometry(step._labels(rows).positives, rows)),
        "Fp and Fe, forward and backward": networks,
        "stress and DCCA, forward and backward": loss,
        "AdamW": partial(step._optimiser.step, networks()),
    }


def test_step(benchmark, record):
    x, y = load("delicious")[:2]
    geometry, batches = LabelGeometry(y), torch.randperm(x.shape[0]).split(BATCH)[:4]
    loss = DCSPELoss(lam=LAM, alpha=ALPHA, stress_weight=1, reduction="sum")
    p, e = torch.randn(2, BATCH, y.shape[1])
    delta, weights = geometry(torch.tensor(y[:BATCH].toarray()), torch.arange(BATCH))
    problem = p, e, delta, weights.fill_diagonal_(0)
    truth = float(literal_loss(*(part.double() for part in problem)))
    assert [float(f(*problem)) for f in (loss, best_torch_loss)] == pytest.approx([truth] * 2, 1e-4)

    steps = {
        "ours": our_step(x, y, geometry, loss),
        "ours, with the loss in eager PyTorch": our_step(x, y, geometry, best_torch_loss),
        "ours, with the loss under `torch.compile`": our_step(
            x, y, geometry, torch.compile(best_torch_loss)
        ),
        "the paper's literal step": literal_step(x, y, geometry),
    }
    runs = {name: [partial(step, rows, RATE) for rows in batches] for name, step in steps.items()}
    times = {name: t.median for name, t in time_interleaved(runs, CPU, 8).items()}
    benchmark(runs["ours"][0])
    record("dcspe-step", [{"step": name, "seconds": t} for name, t in times.items()])
    parts = {name: [part] for name, part in parts_of(steps["ours"], batches[0]).items()}
    stages = time_interleaved(parts, CPU, 2)
    record("dcspe-stages", [{"stage": name, "seconds": t.median} for name, t in stages.items()])
    assert times["ours, with the loss in eager PyTorch"] >= OVER_EAGER_LOSS * times["ours"]
    assert times["the paper's literal step"] >= OVER_LITERAL_STEP * times["ours"]


def test_fit(record):
    """A quick fit counts only if it is also the more accurate one."""
    pytest.importorskip("napkinxc")
    x, y, test_x, test_y = load("delicious")
    scorers = {}  # each one's last model
    fits = {
        "ours": [
            lambda: scorers.update(ours=fastmlr.DCSPE(random_state=0).fit(x, y).predict_proba)
        ],
        "napkinxc": [lambda: scorers.update(napkinxc=napkinxc_scores(x, y, 0))],
    }
    times = {name: t.median for name, t in time_interleaved(fits, CPU, 0).items()}
    precisions = {name: metrics.precision_at_k(test_y, f(test_x), 1) for name, f in scorers.items()}
    assert precisions["ours"] > precisions["napkinxc"]
    record("dcspe-fit", [times | {"target": OVER_NAPKINXC}])
    assert times["ours"] <= OVER_NAPKINXC * times["napkinxc"]
