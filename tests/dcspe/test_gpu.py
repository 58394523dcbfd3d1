import numpy as np
import pytest
import torch
from scipy import sparse

import fastmlr
from fastmlr.dcspe import _step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "arguments", [{"dropout": 0, "input_dropout": 0}, {"preset": "paper", "lam": 9}]
)
@pytest.mark.parametrize("share", [0.1, 1])
def test_the_captured_step_equals_the_eager_one(arguments, share, rows, small, monkeypatch):
    x = sparse.csr_array(rows[0] * (np.random.default_rng(0).random(rows[0].shape) < share))
    captured = small(device="cuda", **arguments).fit(x, rows[1]).transform(x)
    monkeypatch.setattr(_step, "_STEPS_BEFORE_CAPTURE", 10**9)
    eager = small(device="cuda", **arguments).fit(x, rows[1]).transform(x)
    np.testing.assert_allclose(captured, eager, atol=1e-4)


def test_a_model_from_the_gpu_predicts_on_the_cpu(rows, small, tmp_path):
    model = small(device="cuda", epochs=40).fit(*rows[:2])
    assert model.score(*rows[2:]) > 0.8
    model.save(tmp_path)
    scores = fastmlr.DCSPE.load(tmp_path).predict_proba(rows[2])
    np.testing.assert_allclose(scores, model.predict_proba(rows[2]), atol=1e-3)
