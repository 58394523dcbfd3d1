"""SCPNet's accuracy tables: `python bench/scpnet_accuracy.py [TABLE...]`.

The data folder's coco-mini holds classes.txt and the lists train_single.txt, train_full.txt and
val.txt. Image features and each run's figures are kept in runs/scpnet-accuracy, so an interrupted
job continues. Delete that folder after a change to the training code.
"""

import hashlib
import json
import sys
from pathlib import Path

from measuring import DATA, save

import fastmlr
from fastmlr._core.storage import write_json

PHOTOS, WORK = DATA / "coco-mini", Path("runs/scpnet-accuracy")
SEEDS = (0, 1, 2)
ONE, HALF, FULL = "one positive per photo", "half of all labels", "all labels"
NO_TEACHER = {"lambda_cst": 0, "lambda_dstl": 0}
ABLATIONS = {
    "linear classifier": {"method": "linear"},
    "prompts": {"gcn_depth": 0} | NO_TEACHER,
    "prompts, GCN": NO_TEACHER,
    "prompts, GCN, consistency": {"lambda_dstl": 0},
    "prompts, GCN, distillation": {"lambda_cst": 0},
    "all (the defaults)": {},
}
VARIANTS = {
    "none": {},
    "GCN of 2 layers": {"gcn_depth": 2},
    "GCN of 4 layers": {"gcn_depth": 4},
    "A* in the GCN": {"gcn_softmax": True},
    "uniform prior": {"prior": "uniform"},
    "centred prior": {"center_prior": True},
    "the paper's start": {"bias": None, "gcn_zero_init": False},
    "ASL": {"loss": "asl"},
    "Hill": {"loss": "hill"},
    "LSAN": {"loss": "lsan"},
    "BCE": {"loss": "bce"},
}
FIXED_PROMPTS = {"prompt_lr": 0}  # which leaves the text tower out of the loop


def run(labels, settings, seed):
    """The last epoch's figures on the validation photos."""
    if labels == ONE:
        photos = fastmlr.data.load_images(PHOTOS / "train_single.txt")
    else:
        photos = fastmlr.data.load_images(PHOTOS / "train_full.txt", unlisted="negative")
        photos = photos.keep_fraction(0.5, seed=seed) if labels == HALF else photos
    shared = {"backbone": "resnet18+minilm", "cache_dir": WORK / "features", "seed": seed}
    model = fastmlr.SCPNet(photos.class_names, **shared, **settings)
    identity = json.dumps([str(PHOTOS.resolve()), labels, model.settings])
    result = WORK / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    if not result.exists():
        validation = fastmlr.data.load_images(PHOTOS / "val.txt", unlisted="negative")
        write_json(result, model.fit(photos, validation).metrics_)
    figures = json.loads(result.read_text())
    print(labels, settings, f"seed {seed}: mAP {figures['map']:.4f}", flush=True)
    return figures


def runs(labels, settings):
    return [run(labels, settings, seed) for seed in SEEDS]


def accuracy():
    return [{"labels": labels, "runs": runs(labels, {})} for labels in (ONE, HALF, FULL)]


def changes(rows, common):
    return [
        {"name": name, "settings": settings, "runs": runs(ONE, common | settings)}
        for name, settings in rows.items()
    ]


TABLES = {
    "scpnet-accuracy": accuracy,
    "scpnet-ablations": lambda: changes(ABLATIONS, {}),
    "scpnet-variants": lambda: changes(VARIANTS, FIXED_PROMPTS),
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        save(table, TABLES[table]())
