import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from support import run_python

import fastmlr


def test_a_new_process_gives_the_same_scores(rows, small, tmp_path):
    model = small().fit(*rows[:2])
    model.save(tmp_path)
    np.save(tmp_path / "x.npy", rows[2])
    scores = "fastmlr.DCSPE.load('.').predict_proba(numpy.load('x.npy'))"
    run_python(f"import fastmlr, numpy; numpy.save('p', {scores})", cwd=tmp_path)
    assert (np.load(tmp_path / "p.npy") == model.predict_proba(rows[2])).all()


def test_everything_comes_back(fitted, rows, tmp_path):
    fitted.save(tmp_path)
    loaded = fastmlr.DCSPE.load(tmp_path)
    assert vars(loaded).keys() == vars(fitted).keys()
    assert (loaded.get_params(), loaded.history_) == (fitted.get_params(), fitted.history_)
    for method in ("predict", "predict_proba", "transform"):
        results = (getattr(model, method)(rows[2]) for model in (loaded, fitted))
        np.testing.assert_array_equal(*results, strict=True)


def test_class_names_and_numpy_arguments_come_back(rows, small, tmp_path):
    classes = np.array(["no", "ja", "sí"])[rows[1][:, :2].sum(axis=1)]
    model = small(
        epochs=np.int64(2), lam=np.array([1.0, 2.0]), random_state=np.random.RandomState(0)
    )
    model.fit(rows[0], classes).save(tmp_path)
    assert (fastmlr.DCSPE.load(tmp_path).predict(rows[2]) == model.predict(rows[2])).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_format_version_1_opens(preset):
    folder = Path(__file__).parent / "version-1" / preset
    case = json.loads((folder / "expected.json").read_text())
    model = fastmlr.DCSPE.load(folder)
    np.testing.assert_allclose(model.predict_proba(case["x"]), case["scores"], atol=1e-5)
    assert model.predict(case["x"]).tolist() == case["labels"]


@pytest.mark.parametrize(
    "damage",
    [{"network": {"hidden_layers": 10**12}}, {"schema": {"kind": "table"}}, {"decoder": 3}],
)
def test_a_damaged_model_is_named(damage, fitted, tmp_path):
    fitted.save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(ValueError, match="is damaged"):
        fastmlr.DCSPE.load(tmp_path)


def test_an_unfitted_model_is_not_saved(tmp_path):
    with pytest.raises(NotFittedError):
        fastmlr.DCSPE().save(tmp_path)
