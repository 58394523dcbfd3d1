"""DCSPE beside napkinXC and LinearSVC: `python bench/dcspe_sets.py [DATA ...] [MODEL ...]`.

Naming data sets or models measures those rows again, and keeps the others.
"""

import sys
import time
from functools import partial

import measuring
import numpy as np
import torch
from dcspe_rivals import FILES, TEXTS, for_linear_models, linear_svc_scores, load, napkinxc_scores
from scipy import sparse

import fastmlr
from fastmlr import metrics

MANY_LABELS = 1000  # beyond this: one seed, each row's `TOP` labels alone, and so no mAP
TOP = 20
TOO_SLOW = {("finna", "LinearSVC")}


def figures(y, test_y, scores, predicted):
    found = {
        "micro_f1": metrics.micro_f1(test_y, predicted),
        "macro_f1": metrics.macro_f1(test_y, predicted),
        "precision_at_1": metrics.precision_at_k(test_y, scores, 1),
        "psp_at_5": metrics.psp_at_k(test_y, scores, 5, metrics.propensity_weights(y)),
    }
    if sparse.issparse(scores):
        return found
    return found | {"map": metrics.mean_average_precision(test_y, scores)}


def as_sparse(best, columns, labels):
    offsets = np.arange(0, best.size + 1, TOP)
    return sparse.csr_array((best.ravel(), columns.ravel(), offsets), (len(best), labels))


def dcspe(x, y, test_x, test_y):
    runs, many = [], y.shape[1] > MANY_LABELS
    for seed in range(1 if many else 3):
        model, start = fastmlr.DCSPE(random_state=seed), time.process_time()
        model.fit(x, y)
        seconds = time.process_time() - start
        if many:
            scores = as_sparse(*model.predict_topk(test_x, TOP), y.shape[1])
        else:
            scores = model.predict_proba(test_x)
        runs.append(figures(y, test_y, scores, scores >= model.threshold_) | {"seconds": seconds})
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}


def rival(fit, x, y, test_x, test_y):
    """With the threshold that is best on the test rows, which favours it."""
    start = time.process_time()
    x, transform = for_linear_models(x)
    score = fit(x, y, 0)
    seconds, test_x = time.process_time() - start, transform(test_x)
    if y.shape[1] > MANY_LABELS:
        blocks = (test_x[top : top + 1000] for top in range(0, test_x.shape[0], 1000))
        best = [torch.from_numpy(score(block, most=TOP)).topk(TOP) for block in blocks]
        parts = (torch.cat(part).numpy() for part in zip(*best, strict=True))
        scores = as_sparse(*parts, y.shape[1])
    else:
        scores = score(test_x)
    entries = sparse.coo_array(scores)
    order = np.argsort(-entries.data)
    hits = test_y[entries.row[order], entries.col[order]].cumsum(dtype=np.float64)
    threshold = entries.data[order[np.argmax(hits / (np.arange(len(hits)) + 1 + test_y.nnz))]]
    return figures(y, test_y, scores, scores >= threshold) | {"seconds": seconds}


MODELS = {
    "DCSPE": dcspe,
    "napkinXC": partial(rival, napkinxc_scores),
    "LinearSVC": partial(rival, linear_svc_scores),
}

if __name__ == "__main__":
    names = [*FILES, *TEXTS]
    if unknown := set(sys.argv[1:]) - {*names, *MODELS}:
        sys.exit(f"{unknown} is not among {[*names, *MODELS]}")
    rows = {(x["data"], x["model"]): x for x in measuring.load("dcspe-accuracy")["rows"]}
    for name in [x for x in names if x in sys.argv] or names:
        for model in [x for x in MODELS if x in sys.argv] or MODELS:
            if (name, model) not in TOO_SLOW:
                rows[name, model] = {"data": name, "model": model} | MODELS[model](*load(name))
                print(rows[name, model], flush=True)
                ordered = [rows[x, y] for x in names for y in MODELS if (x, y) in rows]
                measuring.save("dcspe-accuracy", ordered)
