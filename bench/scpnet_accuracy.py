"""SCPNet's accuracy tables: `python bench/scpnet_accuracy.py path/to/coco-mini`.

The folder holds classes.txt and the lists train_single.txt, train_full.txt and val.txt. Image
features and each run's figures are kept in runs/scpnet-accuracy, so an interrupted job continues.
Delete that folder after a change to the training code.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import fastmlr
from fastmlr._storage import write_json

WORK = Path("runs/scpnet-accuracy")
SEEDS = (0, 1, 2)
ONE, HALF, FULL = "one positive per photo", "half of all labels", "all labels"
NO_TEACHER = {"lambda_cst": 0, "lambda_dstl": 0}
ABLATIONS = {
    "baseline": {"method": "linear"},
    "prompts": {"gcn_depth": 0} | NO_TEACHER,
    "prompts, GCN": NO_TEACHER,
    "prompts, GCN, consistency": {"lambda_dstl": 0},
    "prompts, GCN, distillation": {"lambda_cst": 0},
    "all (the defaults)": {},
}
# These keep the prompts fixed, which leaves the text tower out of the loop.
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


def run(folder, labels, settings, seed):
    """The last epoch's figures on the validation photos."""
    if labels == ONE:
        photos = fastmlr.data.load_images(folder / "train_single.txt")
    else:
        photos = fastmlr.data.load_images(folder / "train_full.txt", unlisted="negative")
        photos = photos.keep_fraction(0.5, seed=seed) if labels == HALF else photos
    shared = {"backbone": "resnet18+minilm", "cache_dir": WORK / "features", "seed": seed}
    model = fastmlr.SCPNet(photos.class_names, **shared, **settings)
    identity = json.dumps([str(folder.resolve()), labels, model.settings])
    result = WORK / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    if not result.exists():
        validation = fastmlr.data.load_images(folder / "val.txt", unlisted="negative")
        write_json(result, model.fit(photos, validation).metrics_)
    figures = json.loads(result.read_text())
    print(labels, settings, f"seed {seed}: mAP {figures['map']:.4f}", flush=True)
    return figures


def row(folder, labels, settings):
    runs = [run(folder, labels, settings, seed) for seed in SEEDS]
    maps, f1 = (np.array([x[name] for x in runs]) for name in ("map", "micro_f1"))
    return {
        "mAP": f"{maps.mean():.3f} ± {maps.std(ddof=1):.3f}",
        "zero-shot": f"{runs[0]['zero_shot_map']:.3f}",
        "gain": f"{maps.mean() - runs[0]['zero_shot_map']:+.3f}",
        "Micro-F1": f"{f1.mean():.3f} ± {f1.std(ddof=1):.3f}",
    }


def changed(folder, name, settings, common):
    figures = row(folder, ONE, common | settings)
    del figures["zero-shot"]
    words = " ".join(f"`{key}={value}`" for key, value in settings.items())
    return name | {"settings": words} | figures


def tables(folder):
    yield "scpnet-accuracy", [{"labels": x} | row(folder, x, {}) for x in (ONE, FULL, HALF)]
    fixed = {"prompt_lr": 0}
    yield "scpnet-variants", [changed(folder, {"change": x}, s, fixed) for x, s in VARIANTS.items()]
    yield "scpnet-ablations", [changed(folder, {"model": x}, s, {}) for x, s in ABLATIONS.items()]


if __name__ == "__main__":
    for table, rows in tables(Path(sys.argv[1])):
        print(table, rows)
