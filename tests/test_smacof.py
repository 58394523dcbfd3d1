import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform
from sklearn import manifold
from support import assert_near, assert_same_bits

import fastmlr
from fastmlr import reference

OP = "smacof_stress"


@pytest.fixture
def delta(device):
    points = torch.randn(37, 5, dtype=torch.float64)
    return torch.from_numpy(squareform(pdist(points))).float().to(device)


def stress_of(z, delta, weights=None):
    return float(reference.smacof_stress(z.double(), delta, weights)) / 2


@pytest.mark.parametrize("n_components", [1, 2, 6])
@pytest.mark.parametrize("max_iter", [1, 12])
def test_steps_agree_with_scikit_learn(backend, delta, n_components, max_iter):
    init = torch.randn(37, n_components)
    options = {"n_components": n_components, "max_iter": max_iter}
    z, stress, n_iter = fastmlr.smacof(delta, init=init, backend=backend, **options)
    expected = manifold.smacof(
        delta.double().cpu().numpy(),
        init=init.double().numpy(),
        n_init=1,
        eps=1e-6,
        normalized_stress=False,
        return_n_iter=True,
        **options,
    )
    assert_near(z, expected[0])
    assert type(stress) is float
    assert stress == pytest.approx(expected[1], rel=1e-4)
    assert stress == pytest.approx(stress_of(z, delta), rel=1e-5)
    assert n_iter == expected[2]


@pytest.mark.parametrize("eps", [1e9, 1e-3, 1e-5])
def test_seed_and_stopping_agree_with_scikit_learn(backend, delta, eps):
    expected, _, count = manifold.smacof(
        delta.double().cpu().numpy(), n_init=1, random_state=7, eps=eps, return_n_iter=True
    )
    for z, _, n_iter in (
        fastmlr.smacof(delta, seed=7, eps=eps, backend=backend),
        reference.smacof(delta, seed=7, eps=eps),
    ):
        assert n_iter == count < 300
        assert_near(z, expected)


def make_weights(kind):
    weights = torch.rand(37, 37)
    if kind == "mostly zero":
        weights *= torch.rand(37, 37) < 0.15
    elif kind == "disconnected":
        group = torch.arange(37) % 3
        group[5] = 3  # a point on its own
        weights *= group[:, None] == group
    elif kind == "upper triangle":
        weights = weights.triu()
    elif kind == "huge":
        weights *= 1e36
    return weights


@pytest.mark.parametrize("kind", ["dense", "mostly zero", "disconnected", "upper triangle", "huge"])
def test_weights_and_asymmetry_agree_with_the_reference(backend, delta, kind):
    weights = make_weights(kind).to(delta.device)
    delta = (delta * (1 + torch.rand_like(delta) / 4)).masked_fill(weights == 0, torch.nan)
    z, stress, n_iter = fastmlr.smacof(delta, weights=weights, eps=1e-3, backend=backend)
    expected = reference.smacof(delta, weights=weights, eps=1e-3)
    assert_near(z, expected[0])
    assert (stress, n_iter) == (pytest.approx(expected[1], rel=1e-4), expected[2])
    assert stress == pytest.approx(stress_of(z, delta.nan_to_num(), weights), rel=1e-4)


def test_equal_weights_only_scale_the_stress(backend, delta):
    plain = fastmlr.smacof(delta, eps=1e-4, backend=backend)
    weighted = fastmlr.smacof(delta, weights=torch.full_like(delta, 3), eps=1e-4, backend=backend)
    assert_near(weighted[0], plain[0])
    assert weighted[1:] == (pytest.approx(3 * plain[1], rel=1e-5), plain[2])


@pytest.mark.parametrize("bridge", [1e-6, 1e-12, 1e-30])
def test_barely_connected_groups_stay_in_scale(backend, delta, bridge):
    weights = make_weights("disconnected").to(delta.device) + bridge
    z, stress, _ = fastmlr.smacof(delta, weights=weights, max_iter=30, backend=backend)
    assert z.abs().max() < 3 * delta.max()
    expected = reference.smacof(delta, weights=weights, max_iter=30)[1]
    assert stress == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1e7, 1e30])
def test_any_scale_of_dissimilarity_and_start(backend, delta, scale):
    init = torch.randn(37, 2, dtype=torch.float64)
    expected = reference.smacof(delta, init=init, max_iter=3)
    z, stress, _ = fastmlr.smacof(delta * scale, init=init + 1e6, max_iter=3, backend=backend)
    assert_near(z.double() / scale, expected[0])
    assert stress / scale**2 == pytest.approx(expected[1], rel=1e-4)


def test_degenerate_problems(backend, delta):
    zeros = torch.zeros_like(delta)
    for arguments, stress in [
        ({"dissimilarity": delta[:1, :1]}, 0),
        ({"dissimilarity": zeros}, 0),
        ({"dissimilarity": delta, "weights": zeros}, 0),
        ({"dissimilarity": delta, "init": torch.ones(37, 2)}, float(delta.square().sum()) / 2),
    ]:
        result = fastmlr.smacof(**arguments, backend=backend)
        assert not result[0].any()
        assert result[1:] == (pytest.approx(stress), 2)


def test_diagonal_strides_and_gradient_mode_change_nothing(backend, delta):
    weights, init = torch.rand_like(delta), torch.randn(37, 2, requires_grad=True)
    options = {"init": init, "max_iter": 4, "backend": backend}
    for w in (None, weights.clone().fill_diagonal_(torch.nan)):
        expected = fastmlr.smacof(delta, weights=None if w is None else weights, **options)[0]
        odd = delta.clone().fill_diagonal_(torch.nan).T.requires_grad_()
        inputs = [odd, init] + [w] * (w is not None)
        copies = [x.detach().clone() for x in inputs]
        z = fastmlr.smacof(odd, weights=w, **options)[0]
        assert not z.requires_grad
        assert_near(z, expected, 1e-6)
        assert_same_bits([x.detach() for x in inputs], copies)
        with torch.inference_mode(), torch.autocast(delta.device.type):
            assert_same_bits(fastmlr.smacof(odd.clone(), weights=w, **options)[0], z)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_result_is_at_least_float32(delta, dtype):
    z = fastmlr.smacof(delta.to(dtype), max_iter=5)[0]
    assert z.dtype == torch.promote_types(dtype, torch.float32)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-4
    assert_near(z, reference.smacof(delta.to(dtype), max_iter=5)[0], tolerance)


@pytest.mark.filterwarnings("error")
def test_numpy_in_gives_numpy_out():
    hops = np.abs(np.subtract.outer(np.arange(9), np.arange(9)))[::-1, ::-1]
    hops.flags.writeable = False
    init = np.arange(9)[:, None] ** 2
    for name, dtype in (("auto", np.float32), ("reference", np.float64)):
        z, stress, _ = fastmlr.smacof(
            hops, n_components=1, weights=hops < 3, init=init, backend=name
        )
        assert z.dtype == dtype
        np.testing.assert_allclose(z[:, 0], np.arange(-4, 5), atol=1e-4)
        assert stress < 1e-8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dissimilarity", [[0.0]]),
        ("dissimilarity", np.array([["a"]])),
        ("dissimilarity", torch.ones(3, 4)),
        ("dissimilarity", torch.ones(2, 3, 3)),
        ("dissimilarity", torch.ones(0, 0)),
        ("dissimilarity", torch.ones(3, 3, dtype=torch.int64)),
        ("dissimilarity", -torch.ones(3, 3)),
        ("dissimilarity", torch.full((3, 3), torch.nan)),
        ("dissimilarity", torch.full((3, 3), torch.inf)),
        ("weights", torch.ones(4, 4)),
        ("weights", -torch.ones(3, 3)),
        ("weights", torch.full((3, 3), torch.nan)),
        ("init", torch.ones(3, 3)),
        ("init", torch.full((3, 2), torch.inf)),
        ("n_components", 0),
        ("max_iter", 0),
        ("eps", -1.0),
        ("seed", None),
        ("backend", "triton"),
    ],
)
def test_wrong_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        fastmlr.smacof(**{"dissimilarity": torch.ones(3, 3), name: value})
