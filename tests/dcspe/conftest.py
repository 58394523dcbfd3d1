import numpy as np
import pytest

import fastmlr


@pytest.fixture(scope="session")
def rows():
    """X and Y for training, then for testing. Labels are linear in features of wild scales."""
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 12))
    y = (x @ random.normal(size=(12, 7)) > 1.5).astype(np.int64)
    x = x * 10.0 ** random.integers(-4, 5, 12) + 1000
    return x[:400], y[:400], x[400:], y[400:]


@pytest.fixture(scope="session")
def small():
    """Makes an estimator that fits in a fraction of a second."""
    sizes = {"n_components": 8, "hidden_size": 64, "epochs": 12, "batch_size": 64}
    return lambda **arguments: fastmlr.DCSPE(**sizes | {"random_state": 0} | arguments)


@pytest.fixture(
    scope="session", params=[{}, {"preset": "paper", "lam": 100.0}], ids=["default", "paper"]
)
def fitted(request, rows, small):
    return small(**request.param).fit(*rows[:2])
