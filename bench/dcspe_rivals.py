"""The data sets, and the models that DCSPE is compared with.

Like DCSPE, each rival chooses its threshold on a tenth of the training rows, with the same code,
and ends up trained on all of them. A model is a function from features to scores and decisions.
"""

import itertools
import tempfile
from functools import cache

import numpy as np
import torch
from measuring import DATA
from scipy import sparse
from torch import nn

import fastmlr
from fastmlr.dcspe._calibration import best_threshold

FILES = {
    "bibtex": ("mulan/bibtex-train.arff", "mulan/bibtex-test.arff"),
    "Corel5k": ("mulan/Corel5k-train-sparse.arff", "mulan/Corel5k-test-sparse.arff"),
    "delicious": ("mulan/delicious-train.arff", "mulan/delicious-test.arff"),
}
MLP_GRID = [
    {"rate": rate, "input_dropout": input_dropout, "epochs": epochs}
    for rate, input_dropout, epochs in itertools.product((2e-3, 6e-3), (0.2, 0.4), (15, 30))
]


@cache
def load(name):
    """X and Y for training, then for testing, all CSR."""
    train = fastmlr.data.load_tabular(DATA / FILES[name][0])
    test = fastmlr.data.load_tabular(DATA / FILES[name][1], like=train)
    return [sparse.csr_array(x, dtype=np.float32) for x in (train.X, train.Y, test.X, test.Y)]


def dcspe(x, y, seed, **arguments):
    model = fastmlr.DCSPE(random_state=seed, **arguments).fit(x, y)
    return lambda rows: (model.predict_proba(rows), model.predict(rows))


def held_out(fit, x, y, seed):
    """The best threshold on a tenth of the rows for a fit to the others, and its Micro-F1."""
    judging, fitting = np.split(
        np.random.default_rng(seed).permutation(x.shape[0]), [x.shape[0] // 10]
    )
    scores = fit(x[fitting], y[fitting], seed)(x[judging])
    return best_threshold([(slice(None), scores)], y[judging])


def thresholded(fit, x, y, seed):
    threshold, score = held_out(fit, x, y, seed)[0], fit(x, y, seed)
    return lambda rows: (scores := score(rows), scores >= threshold)


def mlp_scores(x, y, seed, rate, input_dropout, epochs):
    """DCSPE's hidden layer and batch size, with BCE, AdamW and a one-cycle schedule."""
    torch.manual_seed(seed)
    x, y = torch.tensor(x.toarray()), torch.tensor(y.toarray())
    network = nn.Sequential(
        nn.Dropout(input_dropout), nn.Linear(x.shape[1], 512), nn.LeakyReLU(), nn.Dropout(0.5),
        nn.Linear(512, y.shape[1]),
    )  # fmt: skip
    network[-1].bias.data = ((y.sum(dim=0) + 0.5) / (len(y) + 1)).logit()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(200)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(network(x[rows]), y[rows])
        (loss * y.shape[1]).backward()
        optimiser.step()
        schedule.step()
    network.eval().requires_grad_(False)
    return lambda rows: network(torch.tensor(rows.toarray())).sigmoid().numpy()


def napkinxc_scores(x, y, seed):
    """Its probabilistic label tree with its defaults. It scores each row's 100 best labels."""
    from napkinxc.models import PLT

    folder = tempfile.TemporaryDirectory()
    model = PLT(folder.name, seed=seed + 1, threads=torch.get_num_threads())
    model.fit(sparse.csr_matrix(x), sparse.csr_matrix(y))

    def score(rows, _kept_alive=folder):
        scores = np.zeros((rows.shape[0], y.shape[1]), np.float32)
        for row, best in enumerate(model.predict_proba(sparse.csr_matrix(rows), top_k=100)):
            labels, probabilities = zip(*best, strict=True)
            scores[row, list(labels)] = probabilities
        return scores

    return score
