"""Random label sets, written in every layout, come back as they were."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from table_support import dense

from fastmlr.data import load_images, load_tabular, load_text

SEEDS = range(8)
NAMES = ["cat", "dog", "hot dog", "café", "R&B", "t-shirt", "hot", "3D", "photo", "猫", "it's", "x"]


def drawn(seed, folder):
    """Every label occurs, and some row has none. `signs` is 1, 0, or -1 for unknown."""
    random = np.random.default_rng(seed)
    names = sorted(map(str, random.choice(NAMES, random.integers(3, 9), replace=False)))
    y = random.random((random.integers(5, 30), len(names))) < random.uniform(0.1, 0.6)
    y = random.permutation(np.vstack([y, np.ones(len(names), bool), np.zeros(len(names), bool)]))
    signs = np.where(y | (random.random(y.shape) < 0.7), y, -1)
    numbers = [np.flatnonzero(row).tolist() for row in y]
    files = [f"{random.integers(16**6):06x}_{row}.jpg" for row in range(len(y))]

    def text(name, *lines):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return folder / name

    def table(header, rows):
        with (folder / "x.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=",;\t"[seed % 3]).writerows([header, *rows])
        return folder / "x.csv"

    text("classes.txt", *names)
    for file in files:
        text(f"images/{file}")
    lists = [[names[x] for x in row] for row in numbers]
    return SimpleNamespace(**locals())


def joined(items, between):
    return between.join(map(str, items))


def with_files(d, rows):
    return list(zip(d.files, rows, strict=True))


def coco(d):
    content = {
        "categories": [{"id": 3 * x + 1, "name": name} for x, name in enumerate(d.names)],
        "images": [{"id": row, "file_name": file} for row, file in enumerate(d.files)],
        "annotations": [
            {"image_id": row, "category_id": 3 * x + 1} for row, x in np.argwhere(d.y).tolist()
        ],
    }
    return d.text("x.json", json.dumps(content))


def voc(d):
    for file, row in with_files(d, d.lists):
        objects = "".join(f"<object><name>{x.replace('&', '&amp;')}</name></object>" for x in row)
        d.text(f"Annotations/{file[:-4]}.xml", f"<annotation>{objects}</annotation>")
    return d.folder


def yolo(d):
    for file, row in with_files(d, d.numbers):
        d.text(f"labels/{file[:-4]}.txt", *(f"{x} .5 .5 .1 .1" for x in row))
    return d.folder


def names_in_a_cell(write, **options):
    def layout(d):
        rows = [(file[:-4], write(row)) for file, row in with_files(d, d.lists)]
        return d.table(["Id", "Finding Labels"], rows)

    return layout, options


OF_POSITIVES = {
    "list": (
        lambda d: d.text("x.txt", *(f"{f},{joined(x, ' ')}" for f, x in with_files(d, d.numbers))),
        {},
    ),
    "list of names": (
        lambda d: d.text("x.txt", *(f"{f} {joined(x, ';')}" for f, x in with_files(d, d.lists))),
        {},
    ),
    "semicolons": names_in_a_cell(";".join),
    "bars": names_in_a_cell("|".join),
    "commas": names_in_a_cell(", ".join, separator=","),
    "slashes": names_in_a_cell("/".join, separator="/"),
    "python": names_in_a_cell(repr),
    "json cells": names_in_a_cell(json.dumps),
    "several columns": (
        lambda d: d.table(
            ["file", *(f"tag{x}" for x in range(len(d.names)))],
            [(file, *row) for file, row in with_files(d, d.lists)],
        ),
        {"labels": "tag*"},
    ),
    "ticks": (
        lambda d: d.table(
            ["path", *d.names], [(f, *x) for f, x in with_files(d, np.where(d.y, "x", ""))]
        ),
        {},
    ),
    "celeba": (
        lambda d: d.text(
            "x.txt",
            len(d.y),
            joined((name.replace(" ", "_") for name in d.names), " "),
            *(f"{f} {joined(x, ' ')}" for f, x in with_files(d, 2 * d.y - 1)),
        ),
        {"convention": "cole"},
    ),
    "jsonl": (
        lambda d: d.text(
            "metadata.jsonl",
            *(json.dumps({"file_name": f, "labels": x}) for f, x in with_files(d, d.lists)),
        ),
        {},
    ),
    "mapping": (lambda d: d.text("x.json", json.dumps(dict(with_files(d, d.lists)))), {}),
    "coco": (coco, {}),
    "voc": (voc, {}),
    "yolo": (yolo, {}),
}


def by_name(photos, d):
    """The signs, in the order of the files and names that were drawn."""
    rows = [photos.paths.index(d.folder / "images" / file) for file in d.files]
    names = [name.replace("_", " ") for name in photos.class_names]
    assert (len(photos), sorted(names)) == (len(d.files), d.names)
    return np.where(photos.known, photos.Y, -1)[np.ix_(rows, list(map(names.index, d.names)))]


@pytest.mark.parametrize("layout", OF_POSITIVES)
def test_images_with_their_positives(layout, tmp_path):
    write, options = OF_POSITIVES[layout]
    for seed in SEEDS:
        path = write(d := drawn(seed, tmp_path / str(seed)))
        for classes in (None, d.names[::-1] if layout != "list" else d.names):
            photos = load_images(path, classes, "negative", **options)
            np.testing.assert_array_equal(by_name(photos, d), d.y, f"seed {seed}")


@pytest.mark.parametrize("seed", SEEDS)
def test_images_with_unknown_labels(seed, tmp_path):
    d = drawn(seed, tmp_path)
    for convention, values in [(None, [0, 1, ""]), ("dualcoop", [0, 1, -1]), ("cole", [-1, 1, 0])]:
        cells = np.array(values, object)[d.signs]
        wide = ["Path", *d.names], [(file, *row) for file, row in with_files(d, cells)]
        long = [(d.files[row], d.names[x], cell) for (row, x), cell in np.ndenumerate(cells)]
        for header, rows in (wide, (["ImageID", "LabelName", "Confidence"], long)):
            photos = load_images(d.table(header, rows), convention=convention)
            np.testing.assert_array_equal(by_name(photos, d), d.signs)


@pytest.mark.parametrize("seed", SEEDS)
def test_texts(seed, tmp_path):
    d = drawn(seed, tmp_path)
    rows = with_files(d, d.lists)
    for write in (";".join, "|".join, ", ".join, repr, json.dumps):
        path = d.table(["text", "tags"], [(text, write(row)) for text, row in rows])
        assert [x.tolist() for x in load_text(path)] == [d.files, d.lists]
    path = d.text("x.jsonl", *(json.dumps({"text": text, "labels": row}) for text, row in rows))
    assert [x.tolist() for x in load_text(path)] == [d.files, d.lists]


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_of_features(seed, tmp_path):
    d = drawn(seed, tmp_path)
    (n, width), x = d.y.shape, d.random.integers(1, 99, (len(d.y), 2)) / 4
    cells = np.hstack([x, np.array([0, 1, "?"], object)[d.signs]])
    attributes = [f"@attribute f{x} real" for x in range(2)]
    attributes += [f'@attribute "{name}" {{0,1}}' for name in d.names]
    header = f"@relation 'x: -C -{width}'", *attributes, "@data"
    entries = [joined((f"{at} {v}" for at, v in enumerate(row) if v != 0), ",") for row in cells]
    np.savez(tmp_path / "x.npz", X=x, Y=d.y, known=d.signs >= 0)
    for path, labels in [
        (d.table(["f0", "f1", *d.names], cells.tolist()), -width),
        (d.text("dense.arff", *header, *(joined(row, ",") for row in cells)), None),
        (d.text("sparse.arff", *header, *(f"{{{row}}}" for row in entries)), None),
        (tmp_path / "x.npz", None),
    ]:
        table = load_tabular(path, labels=labels)
        np.testing.assert_array_equal(dense(table.X), x)
        np.testing.assert_array_equal(np.where(table.known, dense(table.Y), -1), d.signs)

    features = [f"0:{a} 1:{b}" for a, b in x]
    lines = [f"{joined(row, ',')} {rest}" for row, rest in zip(d.numbers, features, strict=True)]
    d.text("trn_X_Y.txt", f"{n} {width}", *(joined(map("{}:1".format, r), " ") for r in d.numbers))
    for path in (
        d.text("x.svm", *lines),
        d.text("X_data.txt", f"{n} 2 {width}", *lines),
        d.text("x_trSplit.txt", *range(1, n + 1)),
        d.text("trn_X_Xf.txt", f"{n} 2", *features),
    ):
        table = load_tabular(path)
        np.testing.assert_array_equal(dense(table.X), x)
        np.testing.assert_array_equal(dense(table.Y), d.y)
