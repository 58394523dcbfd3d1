"""Texts in and tags out, from Python and by the commands."""

import csv
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from support import cli

import fastmlr
from fastmlr.encoders import words

WORDS = {"oil": ["Barrel", "crude"], "grain": ["wheat", "maize"], "=fx": ["円", "मुद्रा"]}
QUICK = "--epochs", 20, "--batch-size", 40, "--set", "hidden_size=32", "--device", "cpu"


@pytest.fixture(scope="module")
def news():
    random = np.random.default_rng(0)
    labels = [[name for name in WORDS if random.random() < 0.4] for _ in range(160)]
    rows = ([f"w{random.integers(9)}", *(x for name in row for x in WORDS[name])] for row in labels)
    return [", ".join(row) for row in rows], labels


@pytest.fixture(scope="module")
def model(news, small):
    return small(batch_size=20).fit(*news)


@pytest.fixture(scope="module")
def folder(news, tmp_path_factory):
    """With the same rows in three formats, and a model whose fields have names of their own."""
    folder, frame = tmp_path_factory.mktemp("text"), pd.DataFrame(news, ["body", "topics"]).T
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    frame.assign(topics=frame.topics.str.join(";")).to_csv(folder / "a.csv", index=False)
    lines = frame.topics.map(lambda row: "".join(f"__label__{x} " for x in row)) + frame.body
    (folder / "a.txt").write_text("\n".join(lines), "utf-8")
    fields = "--text", "body", "--labels", "topics"
    files = folder / "a.jsonl", "--test", folder / "a.csv", "--out", folder / "model"
    assert cli("train", "dcspe", *files, *fields, *QUICK) == 0
    return folder


def lines_of(capsys, *command):
    assert cli(*command, "--format", "csv") == 0
    return list(csv.reader(io.StringIO(capsys.readouterr().out)))[1:]


def test_words_decide_in_any_case_and_script(model):
    assert model.label_names_ == ["=fx", "grain", "oil"]
    predicted = model.predict(["BARREL of ｃｒｕｄｅ", "wheat/maize 日本円 मुद्रा"])
    assert predicted.tolist() == [[0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    "convert", [tuple, np.array, pd.Series, lambda x: pd.Series(x, dtype="string")[::-1][::-1]]
)
def test_every_container_of_texts_gives_the_same_scores(convert, model, news):
    assert (model.predict_proba(convert(news[0])) == model.predict_proba(news[0])).all()


def test_the_features_are_scikit_learns_tf_idf(news):
    texts = [*news[0], "", "wheat wheat wheat"]
    encoder, features = words.WordEncoder.fit(texts)
    assert (encoder(texts) != features).nnz == 0
    encoder, features = words.WordEncoder(np.zeros(0, np.int32), np.zeros(0), 0, False).extended(
        texts
    )
    theirs = TfidfVectorizer(
        analyzer=lambda text: [
            x for part in text.casefold().split() for x in words._keys(part, False)
        ],
        sublinear_tf=True,
        lowercase=False,
        vocabulary=dict(zip(encoder.keys.tolist(), range(encoder.width), strict=True)),
    ).fit_transform(texts)
    theirs = normalize(theirs.toarray() * words._WEIGHTS[encoder.keys >> words._HASH_BITS])
    np.testing.assert_allclose(features.toarray(), 5 * theirs, 1e-5)


def test_empty_missing_and_unseen_texts_score_alike(model):
    scores = model.predict_proba(["", None, np.nan, pd.NA, "qqq zzz"])
    assert np.isfinite(scores).all()
    assert (scores == scores[0]).all()


def test_a_saved_model_gives_the_same_scores(model, news, tmp_path):
    model.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
    for loaded in fastmlr.DCSPE.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert (loaded.predict_proba(news[0]) == model.predict_proba(news[0])).all()


def test_a_refit_may_change_between_texts_and_features(news, rows, small):
    model = small(epochs=1).fit(*news)
    with pytest.raises(TypeError, match="fitted to texts"):
        model.predict(rows[0])
    assert model.fit(*rows[:2]).text_fields_ is None
    with pytest.raises(TypeError, match="fitted to features"):
        model.predict(news[0])


@pytest.mark.parametrize(
    ("x", "cause"), [("oil", r"pass \[text\]"), (["oil", 3], "row 1"), (["", " "], "a word")]
)
def test_wrong_texts_are_named(x, cause, small):
    with pytest.raises((TypeError, ValueError), match=cause):
        small().fit(x, [["a"], []])


def test_evaluate_finds_the_fields_of_training(folder):
    trained = json.loads((folder / "model" / "metrics.json").read_text())
    assert cli("evaluate", folder / "model", folder / "a.jsonl", "--json", folder / "e.json") == 0
    assert trained == json.loads((folder / "e.json").read_text())
    assert trained["micro_f1"] > 0.95


def test_fasttexts_lines_train_without_those_that_have_no_label(folder, news, tmp_path, capsys):
    assert cli("train", "dcspe", folder / "a.txt", "--out", tmp_path, *QUICK, "--epochs", 1) == 0
    assert f"left out {news[1].count([])} of 160 rows" in capsys.readouterr().err
    assert fastmlr.DCSPE.load(tmp_path).label_names_ == ["=fx", "grain", "oil"]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("new.txt", "crude, barrel\nwheat maize", []),
        ("new.jsonl", '{"text": "crude barrel"}\n{"text": "wheat maize"}', []),
        ("new.csv", "id,story\n1,crude barrel\n2,wheat maize", ["--text", "story"]),
    ],
)
def test_predict_takes_new_text(name, content, flags, folder, capsys):
    (folder / name).write_text(content)
    lines = lines_of(capsys, "predict", folder / "model", folder / name, *flags)
    assert [line[:2] for line in lines] == [["1", "oil"], ["2", "grain"]]


def test_suggest_finds_the_labels_that_were_taken_out(folder, news, capsys, monkeypatch):
    monkeypatch.setattr("fastmlr.models.base._BLOCK", 100)
    frame = pd.DataFrame(news, ["text", "labels"]).T
    taken = {row: labels[-1] for row, labels in enumerate(news[1]) if labels and row % 9 == 0}
    frame["labels"] = [x[:-1] if row in taken else x for row, x in enumerate(news[1])]
    frame.to_json(folder / "gaps.jsonl", orient="records", lines=True)
    command = "suggest", folder / "model", folder / "gaps.jsonl", "--top", len(taken)
    lines = lines_of(capsys, *command)
    assert {int(row) - 1: label.lstrip("'") for row, label, _ in lines} == taken
    scores = [float(line[2]) for line in lines]
    assert scores == sorted(scores, reverse=True)
    assert cli(*command, "--format", "json") == 0
    assert [row["score"] for row in json.loads(capsys.readouterr().out)] == scores
