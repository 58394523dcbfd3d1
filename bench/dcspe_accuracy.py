"""DCSPE's accuracy tables: `python bench/dcspe_accuracy.py [accuracy] [terms] [paper]`."""

import sys
from functools import partial

from dcspe_rivals import (
    FILES,
    MLP_GRID,
    dcspe,
    held_out,
    load,
    mlp_scores,
    napkinxc_scores,
    thresholded,
)
from measuring import save
from trainer_tables import HEADINGS, spread

import fastmlr
from fastmlr import metrics

SEEDS = (0, 1, 2)
TERMS = {
    "no stress term": {"stress_weight": 0},
    "no Gram terms": {"alpha": 0},
    "the vote alone": {"vote_share": 1},
    "the head alone": {"vote_share": 0},
}


def on_test_rows(name, fit):
    """The mean and standard deviation over seeds."""
    x, y, test_x, test_y = load(name)
    runs = [metrics.summary(test_y, *fit(x, y, seed)(test_x)) for seed in SEEDS]
    return {key: spread([run[key] for run in runs]) for key in HEADINGS}


def accuracy():
    for name in FILES:
        mlps = [partial(mlp_scores, **settings) for settings in MLP_GRID]
        mlp = max(mlps, key=lambda fit: held_out(fit, *load(name)[:2], seed=0)[1])
        fits = {
            "DCSPE": dcspe,
            "tuned MLP": partial(thresholded, mlp),
            "napkinXC": partial(thresholded, napkinxc_scores),
        }
        for model, fit in fits.items():
            chosen = {"settings": mlp.keywords} if model == "tuned MLP" else {}
            yield {"data": name, "model": model} | on_test_rows(name, fit) | chosen


def terms():
    for model, arguments in TERMS.items():
        for name in FILES:
            yield {"model": model, "data": name} | on_test_rows(name, partial(dcspe, **arguments))


def paper():
    """λ is searched once, with the first seed."""
    arguments = {"preset": "paper", "n_components": 0.2}
    lam = fastmlr.DCSPE(random_state=0, **arguments).fit(*load("delicious")[:2]).lam_
    models = {
        "both terms": {"lam": lam},
        "DCCA only": {"lam": lam, "stress_weight": 0},
        "DMDS only": {"lam": 0},
    }
    for model, changes in models.items():
        figures = on_test_rows("delicious", partial(dcspe, **arguments, **changes))
        yield {"model": model, "settings": changes} | figures


if __name__ == "__main__":
    for table in (accuracy, terms, paper):
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            rows = []
            for row in table():
                print(row, flush=True)
                rows.append(row)
            save(f"dcspe-{table.__name__}", rows)
