"""`calibrate`, `block` and each label's errors, from Python and by the commands."""

import copy
import json
import pickle

import numpy as np
import pytest
from support import cli

import fastmlr
from fastmlr.models.evaluation import Truth
from fastmlr.models.operating_point import thresholds_for


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize("name", ["precision", "recall"])
def test_an_aim_is_reached_narrowly_and_kept(name, model, rows, tmp_path):
    x, y = rows[2:]
    aim = 0.97 if name == "recall" else model.evaluate(x, y)["micro_precision"] + 0.03
    scores = model.predict_proba(x)
    assert aim <= model.calibrate(x, y, **{name: aim}).evaluate(x, y)[f"micro_{name}"] < aim + 0.03
    model.save(tmp_path)
    for kept in model, fastmlr.models.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert (kept.predict_proba(x) == scores).all()
        assert (kept.predict(x) == (scores >= model.thresholds_)).all()
    assert model.fit(*rows[:2]).thresholds_ is None


def test_the_later_of_a_threshold_and_calibrate_decides(rows, small):
    model, (x, y) = small(threshold=1.0).fit(*rows[:2]), rows[2:]
    assert model.calibrate(x, y).predict(x).any()
    assert not model.set_params(threshold=1.0).predict(x).any()


@pytest.mark.parametrize(
    ("aim", "cause"),
    [
        ({"precision": 0.9, "recall": 0.9}, "choose one"),
        ({"precision": 90}, "at most 1"),
        ({"precision": 1.0}, "no threshold gives these rows a precision of 1"),
    ],
)
def test_a_wrong_aim_changes_nothing(aim, cause, model, rows):
    with pytest.raises(ValueError, match=cause):
        model.calibrate(rows[2][[0, 0]], [rows[3][0], 1 - rows[3][0]], **aim)
    assert model.thresholds_ is None


def test_only_labels_with_rows_enough_get_their_own_threshold():
    random = np.random.default_rng(0)
    chances = random.random((4000, 4)) * [1, 1, 0.002, 0.002]
    y = np.where(random.random((4000, 4)) < 0.1, np.nan, random.random((4000, 4)) < chances)
    labels = fastmlr.data.as_dataset(chances, y).labels
    scores = chances / [1, 2, 1, 1]  # the second label is shy
    blocks = [(part, scores[part], None) for part in (slice(0, 999), slice(999, 4000))]
    thresholds = thresholds_for(blocks, Truth.of(labels, labels.names), 0.8, None)
    assert thresholds[1] < 0.7 * thresholds[0]
    assert thresholds[2] == thresholds[3]
    assert np.nanmean(y[scores >= thresholds]) == pytest.approx(0.8, abs=0.002)


def test_each_label_has_its_counts_and_its_worst_rows(model, rows):
    x, y = rows[2], np.roll(rows[3], 1, axis=0)
    scores, predicted = model.predict_proba(x)[:, 2], model.predict(x)[:, 2]
    figures = model.evaluate(x, y, per_class=True)["per_class"]["2"]
    assert figures["support"] == y[:, 2].sum()
    for kind, wrong, sign in (
        ("positive", predicted > y[:, 2], -1),
        ("negative", predicted < y[:, 2], 1),
    ):
        worst = sorted(np.flatnonzero(wrong), key=lambda row: sign * scores[row])
        assert figures[f"false_{kind}s"] == len(worst)
        assert figures[f"false_{kind}_rows"] == [str(row + 1) for row in worst[:3]]


def test_blocked_labels_make_room_for_others(model, rows):
    [(_, best)] = model.answers(rows[2][:1], top=3)
    [(_, rest)] = model.answers(rows[2][:1], top=2, block=[next(iter(best))])
    assert list(rest) == list(best)[1:]
    with pytest.raises(ValueError, match="label names, got 'oil'"):
        next(model.answers(rows[2], block=["oil"]))


def test_the_command_saves_thresholds_or_leaves_the_model(model, rows, tmp_path, capsys):
    model.save(folder := tmp_path / "model")
    np.savez(data := tmp_path / "rows.npz", X=rows[2], Y=rows[3])
    before = (folder / "model.json").read_bytes()
    assert cli("calibrate", folder, data, "--recall", 2) == 2
    assert (folder / "model.json").read_bytes() == before
    assert cli("calibrate", folder, data, "--recall", 0.99) == 0
    assert cli("evaluate", folder, data, "--per-class", "--json", tmp_path / "e.json") == 0
    assert json.loads((tmp_path / "e.json").read_text())["micro_recall"] >= 0.99
    assert "false_negative_rows" in capsys.readouterr().out
