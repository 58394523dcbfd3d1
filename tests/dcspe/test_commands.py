import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from support import cli
from trainer_support import FIGURES

import fastmlr
from fastmlr.dcspe._decoding import Decoder

LABELS = [*(f"tag_{i}" for i in range(6)), "=tag_[red]"]
QUICK = "--epochs", 10, "--set", "hidden_size=32", "--device", "cpu"


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    """With train.csv, test.csv in another column order, new.csv without labels, and a model."""
    folder = tmp_path_factory.mktemp("dcspe")
    train, test = (
        pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y, columns=LABELS))
        for x, y in (rows[:2], rows[2:])
    )
    train.to_csv(folder / "train.csv", index=False)
    test.iloc[:, ::-1].to_csv(folder / "test.csv", index=False)
    test.drop(columns=LABELS).head(5).to_csv(folder / "new.csv", index=False)
    files = folder / "train.csv", "--test", folder / "test.csv", "--out", folder / "model"
    assert cli("train", "dcspe", *files, "--labels", "*tag_*", *QUICK) == 0
    return folder


def test_evaluate_repeats_the_figures_of_training(folder):
    trained = json.loads((folder / "model" / "metrics.json").read_text())
    assert cli("evaluate", folder / "model", folder / "test.csv", "--json", folder / "e.json") == 0
    assert trained == json.loads((folder / "e.json").read_text())
    assert list(trained) == FIGURES
    assert trained["micro_f1"] > 0.7
    assert (folder / "model" / "curves.png").exists()


def test_predict_keeps_names_as_text(folder, capsys):
    assert cli("predict", folder / "model", folder / "new.csv", "--top", 7, "--format", "csv") == 0
    lines = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert len(lines) == 35
    assert {line["label"] for line in lines} == {*LABELS[:6], "'=tag_[red]"}


def test_a_model_of_one_class_per_row_serves_the_commands(rows, small, tmp_path, capsys):
    x = pd.DataFrame(rows[0], dtype=np.float32).add_prefix("x")
    classes = np.array(["low", "middle", "high"])[rows[1][:, :2].sum(axis=1)]
    model = small(epochs=2).fit(x, classes)
    model.save(tmp_path)
    x.join(pd.get_dummies(classes, dtype=int)).to_csv(tmp_path / "rows.csv", index=False)
    assert cli("predict", tmp_path, tmp_path / "rows.csv", "--format", "csv") == 0
    output = capsys.readouterr()
    assert output.err == ""
    assert [row["label"] for row in csv.DictReader(io.StringIO(output.out))] == [*model.predict(x)]
    assert cli("evaluate", tmp_path, tmp_path / "rows.csv", "--json", tmp_path / "e.json") == 0
    figures = json.loads((tmp_path / "e.json").read_text())
    assert figures["micro_f1"] == pytest.approx(model.score(x, classes))


def test_neighbours(folder, capsys):
    assert cli("neighbours", folder / "model", "tag_0") == 0
    assert "=tag_[red]" in capsys.readouterr().out


def test_a_file_without_labels_cannot_be_evaluated(folder, capsys):
    assert cli("evaluate", folder / "model", folder / "new.csv") == 2
    assert "has no known label" in capsys.readouterr().err


def test_a_model_is_replaced_only_when_asked(folder, tmp_path, capsys):
    command = (
        "train",
        "dcspe",
        folder / "train.csv",
        "--labels",
        "*tag_*",
        "--out",
        tmp_path,
        *QUICK,
    )
    assert [cli(*command), cli(*command), cli(*command, "--overwrite")] == [0, 2, 0]
    assert "--overwrite" in capsys.readouterr().err


def test_the_defaults_on_real_data(data_folder, tmp_path):
    train, test = (data_folder / "mulan" / f"bibtex-{part}.arff" for part in ("train", "test"))
    assert cli("train", "dcspe", train, "--test", test, "--out", tmp_path) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["micro_f1"] >= 0.48


@pytest.mark.parametrize(("top", "threshold"), [(1, None), (9, None), (2, 0.5), (None, 0.5)])
def test_answers_are_best_first(top, threshold, fitted, rows):
    answers = fitted.answers(rows[2], top=top, threshold=threshold)
    for scores, answer in zip(fitted.predict_proba(rows[2]), answers, strict=True):
        ranked = sorted(zip("0123456", scores, strict=True), key=lambda pair: -pair[1])
        assert list(answer.labels.items()) == [x for x in ranked if x[1] >= (threshold or 0)][:top]


def test_predict_holds_a_block_of_rows_at_a_time(folder, capsys, monkeypatch):
    command = "predict", folder / "model", folder / "new.csv", "--top", 2
    assert cli(*command) == 0
    whole, sizes, score = capsys.readouterr().out, [], Decoder.scores
    monkeypatch.setattr("fastmlr.models.base._BLOCK", 14)
    monkeypatch.setattr(Decoder, "scores", lambda self, x: sizes.append(len(x)) or score(self, x))
    assert cli(*command) == 0
    assert (capsys.readouterr().out, sizes) == (whole, [2, 2, 1])


def test_one_large_feature_index_costs_nothing(tmp_path, capsys):
    rows = [f"{row % 2} {row % 2 + 1}:1" for row in range(40)]
    (data := tmp_path / "rows.txt").write_text("\n".join([*rows, "0 1:1 4999999:1"]))
    out = tmp_path / "model"
    assert cli("train", "dcspe", data, "--test", data, "--out", out, *QUICK, "--epochs", 60) == 0
    assert json.loads((out / "metrics.json").read_text())["precision_at_1"] == 1
    assert sum(path.stat().st_size for path in out.glob("model*")) < 100_000
    model = fastmlr.DCSPE.load(out)
    assert (model.n_features_in_, model.feature_names_[-1]) == (4_999_999, "4999999")
    assert not isinstance(model.feature_names_, list)
    data.write_text("2:1 77:5\n")
    capsys.readouterr()
    assert cli("predict", out, data, "--top", 1, "--format", "csv") == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("1,1,")


def test_suggest_keeps_to_the_unknown_labels_if_there_are_any(folder, capsys):
    def suggested(table):
        table.to_csv(folder / "gaps.csv", index=False)
        assert cli("suggest", folder / "model", folder / "gaps.csv", "--format", "json") == 0
        return [(int(x["input"]) - 1, x["label"]) for x in json.loads(capsys.readouterr().out)]

    table = pd.read_csv(folder / "test.csv")
    among_negatives = [table.loc[place] for place in suggested(table)]
    assert among_negatives == [0] * 20
    positive, negative = table.tag_0.idxmax(), table.tag_0.idxmin()
    table.loc[[positive, negative], "tag_0"] = np.nan
    assert suggested(table) == [(positive, "tag_0"), (negative, "tag_0")]


@pytest.mark.parametrize("command", ["evaluate", "predict", "suggest"])
def test_a_model_of_features_refuses_the_flags_for_text(command, folder, capsys):
    assert cli(command, folder / "model", folder / "test.csv", "--text", "x0") == 2
    assert "for text only" in capsys.readouterr().err
