"""Extra memory at sizes where anything of size n² would not fit."""

import time
from functools import partial

import numpy as np
import pytest
import torch
from measuring import extra_megabytes
from scipy import sparse

import fastmlr
from fastmlr.testing._ops import OPS


def sparse_rows(rows, features, labels):
    """Each row has five labels of Zipf-like frequencies, and eight features for each of them."""
    random = np.random.default_rng(0)
    frequencies = 1 / np.arange(10, labels + 10)
    chosen = random.choice(labels, (rows, 5), p=frequencies / frequencies.sum())
    columns = random.integers(features, size=(labels, 8))[chosen].reshape(rows, -1)

    def matrix(columns, width):
        offsets = np.arange(0, columns.size + 1, columns.shape[1])
        entries = np.ones(columns.size, np.float32), columns.ravel(), offsets
        return (sparse.csr_array(entries, (rows, width)) > 0).astype(np.float32)

    return matrix(columns, features), matrix(chosen, labels)


def op_step(op):
    problem = op(op.memory_limit[0])
    return partial(problem.step, problem.ours("auto"))


def output_layer():
    hidden, weight = (torch.randn(n, 128).div_(8).requires_grad_() for n in (1024, 1_000_000))
    targets = fastmlr.LabelIndices(torch.randint(len(weight), (1024, 5)))
    return lambda: fastmlr.linear_loss(hidden, weight, targets).backward()


def many_rows(**arguments):
    x, y = sparse_rows(270_000, 5000, 1000)
    return lambda: fastmlr.DCSPE(epochs=1, random_state=0, **arguments).fit(x, y)


def many_labels():
    x, y = sparse_rows(15_000, 100_000, 30_000)
    return lambda: fastmlr.DCSPE(epochs=1, random_state=0).fit(x, y).predict_topk(x, 5)


WORK = {
    **{
        f"`{name}`, {op.memory_limit[0]}": (partial(op_step, op), op.memory_limit[1])
        for name, op in OPS.items()
        if op.memory_limit
    },
    "`linear_loss`, batch=1024,n=1000000,d=128, whose gradients are 513 MB": (
        output_layer,
        513 + 64,
    ),
    "DCSPE `fit`, one epoch: 270,000 sparse rows, 5,000 features, 1,000 labels": (many_rows, 2000),
    "the same with the paper's preset": (lambda: many_rows(preset="paper", lam=1e5), 2000),
    "DCSPE `fit`, one epoch, and `predict_topk`: 15,000 sparse rows, 100,000 features, "
    "30,000 labels": (many_labels, 2000),
}


@pytest.mark.parametrize("name", WORK, ids=range(len(WORK)))
def test_memory(name, record):
    prepare, limit = WORK[name]
    work, began = prepare(), time.perf_counter()
    used = extra_megabytes(work)
    seconds = round(time.perf_counter() - began, 1)
    record("memory", [{"work": name, "MB": round(used), "target": limit, "seconds": seconds}])
    assert used <= limit
