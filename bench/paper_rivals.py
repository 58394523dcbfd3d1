"""The paper's preset beside the methods that it is compared with: `python bench/paper_rivals.py`.

No method is tuned, except that the preset searches λ on held-out rows, with the first seed.
"""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import DATA, save
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain
from sklearn.preprocessing import StandardScaler
from trainer_tables import spread

import fastmlr

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (0, 1, 2)
FILES = {
    "flags": "mulan/flags-{}.arff",
    "emotions": "mulan/emotions-{}.arff",
    "yeast": "libsvm/yeast_{}.txt",
}


def load(name):
    """Dense X and Y for training, then for testing. All but 0/1 features are standardised."""
    train = fastmlr.data.load_tabular(DATA / FILES[name].format("train"))
    test = fastmlr.data.load_tabular(DATA / FILES[name].format("test"), like=train)
    x, y, test_x, test_y = (
        sparse.csr_array(x, dtype=np.float32).toarray() for x in (train.X, train.Y, test.X, test.Y)
    )
    if not np.isin(x, (0, 1)).all():
        x, test_x = map(StandardScaler().fit(x).transform, (x, test_x))
    return x, y, test_x, test_y


def preset(x, y, seed, lam):
    return fastmlr.DCSPE(preset="paper", lam=lam, random_state=seed).fit(x, y).predict


def example(name, x, y, seed):
    predict = runpy.run_path(str(EXAMPLES / f"{name}.py"))["fit"](*map(torch.tensor, (x, y)), seed)
    return lambda rows: predict(torch.tensor(rows)).numpy()


def binary_relevance(x, y, seed):
    return OneVsRestClassifier(logistic(seed)).fit(sparse.csr_array(x), y).predict


def chain(x, y, seed):
    model = ClassifierChain(logistic(seed), order="random", random_state=seed)
    model.fit(sparse.csr_array(x), y)
    return model.predict


def logistic(seed):
    return LogisticRegression(solver="liblinear", random_state=seed)


def rows_of(name):
    x, y, test_x, test_y = load(name)
    lam = fastmlr.DCSPE(preset="paper", random_state=SEEDS[0]).fit(x, y).lam_
    models = {
        "DCSPE, the paper's preset": partial(preset, lam=lam),
        "C2AE": partial(example, "c2ae"),
        "CLEMS": partial(example, "clems"),
        "binary relevance": binary_relevance,
        "classifier chain": chain,
    }
    for model, fit in models.items():
        answers = [fit(x, y, seed)(test_x) for seed in SEEDS]
        f1 = partial(f1_score, test_y, zero_division=0)
        yield {"data": name, "model": model} | {
            f"{mean}_f1": spread([f1(z, average=mean) for z in answers])
            for mean in ("micro", "macro")
        }


if __name__ == "__main__":
    rows = []
    for name in FILES:
        for row in rows_of(name):
            print(row, flush=True)
            rows.append(row)
    save("dcspe-paper-rivals", rows)
