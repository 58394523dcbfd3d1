import numpy as np
import pytest
import torch

import fastmlr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings",
    [
        {"cached_views": 2},
        {"tower": "resnet", "train_image_tower": True},
        *({"method": x} for x in ("scpnet", "linear", "dualcoop", "ssgrl", "sst", "sarb")),
    ],
    ids=str,
)
def test_a_model_from_the_gpu_predicts_on_the_cpu(settings, tiny, photos, tmp_path):
    model = tiny(device="cuda", **settings).fit(photos)
    model.save(tmp_path)
    scores = fastmlr.SCPNet.load(tmp_path, device="cpu").predict_proba(photos)
    assert scores.std(axis=0).max() > 1e-4
    np.testing.assert_allclose(scores, model.predict_proba(photos), atol=2e-3)  # cuDNN takes TF32


def test_training_on_the_gpu_follows_that_on_the_cpu(tiny, photos):
    on_gpu, on_cpu = (tiny(device=x).fit(photos).predict_proba(photos) for x in ("cuda", "cpu"))
    assert np.abs(on_cpu - tiny().predict_proba(photos)).max() > 0.05
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-3)
