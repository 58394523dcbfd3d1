"""SCPNet's accuracy tables: `python bench/scpnet_accuracy.py [TABLE...]`.

They need coco-mini and corel5k-photos.tar.gz in the data folder. Image features and each run's
figures are kept in runs/scpnet-accuracy, so an interrupted job continues. Delete its `figures`
after a change to the training code.
"""

import sys

import numpy as np
from measuring import save
from scpnet_runs import ALL, COCO, COCO_RN50, COCO_SMALL, COREL, HALF, ONE, SIGLIP, text_features
from sklearn.linear_model import RidgeCV

from fastmlr import metrics

SEEDS = (0, 1, 2)
# Where methods are compared, none gives way to the zero-shot model.
AS_TRAINED = {"held_out": 0}
# Without the probe, which would hide what the other parts do.
PRIOR_BASE = {"probe": False, "batch_size": 128, "epochs": 5} | AS_TRAINED
GCN = {"gcn_depth": 3, "gcn_lr": 1e-3}
TEACHER = {"lambda_cst": 0.125, "lambda_dstl": 0.125}
METHODS = {
    "defaults (SPLC)": {},
    "no probe": {"probe": False},
    "BCE": {"loss": "bce"},
    "LSAN": {"loss": "lsan"},
    "ASL": {"loss": "asl"},
    "Hill": {"loss": "hill"},
    "ROLE": {"loss": "role", "expected_positives": 2.9},
    "LL-R": {"loss": "ll-r"},
    "LL-Ct": {"loss": "ll-ct"},
    "LL-Cp": {"loss": "ll-cp"},
    "GR": {"loss": "gr"},
    "GCN over the names": {"gcn_depth": 3},
    "ML-GCN": {"prior": "cooccurrence", "gcn_depth": 2, "label_lr": 0, "loss": "bce"},
    "linear classifier": {"method": "linear"},
}


def runs(task, labels, settings):
    return [task.run(labels, settings, seed) for seed in SEEDS]


def ridge(task, labels):
    """scikit-learn's, on the probe's features, with the penalty that leaving one out chooses."""
    train, validation = task.photos(labels, 0), task.validation
    x, new_x = (task.described(photos).double().numpy() for photos in (train, validation))
    alphas = x.var(0).sum() * np.logspace(-2, 2, 9)
    scores = RidgeCV(alphas=alphas).fit(x, train.Y.astype(float)).predict(new_x)
    return metrics.mean_average_precision(validation.Y, scores)


def accuracy():
    return [
        {"task": task.name, "labels": x, "ridge": ridge(task, x), "runs": runs(task, x, {})}
        for task in (COCO, COCO_RN50, COCO_SMALL, COREL)
        for x in ((ONE, HALF, ALL) if task is COCO_SMALL else (ONE, ALL))
    ]


def prior():
    siglip = text_features(SIGLIP, COREL.validation.class_names)
    siglip = (siglip - siglip.mean(0)).numpy()
    siglip /= np.linalg.norm(siglip, axis=1, keepdims=True)
    together = COREL.photos(ALL, 0).Y.astype(np.float32)
    together = together.T @ together / np.maximum(together.sum(0), 1)[:, None]
    both = GCN | TEACHER
    few = both | {"k": 8}
    rows = {
        "neither GCN nor teacher": {},
        "GCN": GCN,
        "teacher": TEACHER,
        "both": both,
        "both, uniform prior": both | {"prior": "uniform"},
        "both, centred features": both | {"center_prior": True},
        "both, few neighbours": few,
        "both, SigLIP's centred text features": few | {"prior": siglip @ siglip.T},
        "both, co-occurrence in the full labels": few | {"prior": together},
    }

    def shown(x):
        return {k: v for k, v in x.items() if k not in both and np.isscalar(v)}

    return [
        {"name": name, "settings": shown(x), "runs": runs(COREL, ONE, PRIOR_BASE | x)}
        for name, x in rows.items()
    ]


def methods():
    rows = []
    for name, settings in METHODS.items():
        # One label a photo gives no co-occurrence.
        kinds = (HALF,) if settings.get("prior") == "cooccurrence" else (ONE, HALF)
        figures = {labels: runs(COCO, labels, settings | AS_TRAINED) for labels in kinds}
        rows.append({"name": name, "settings": settings, "runs": figures})
    return rows


def dualcoop():
    """Each step runs two whole prompts a class through SigLIP, so it takes the commonest few."""
    few = COCO.with_classes(np.argsort(-COCO.photos(ALL, 0).Y.sum(0), kind="stable")[:4])
    return [{"labels": HALF, "runs": [few.run(HALF, {"method": "dualcoop"} | AS_TRAINED, 0)]}]


TABLES = {
    "scpnet-accuracy": accuracy,
    "scpnet-methods": methods,
    "scpnet-prior": prior,
    "scpnet-dualcoop": dualcoop,
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        save(table, TABLES[table]())
