"""`pytest tests/ops --backends=triton --device=cuda` runs the op tests on another back end.

A test that takes `backend` runs once per back end, and for the CPU kernels once per instruction
set. It names its op in a parameter `op` or in its module's OP.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from fastmlr.ops._runtime import routing
from fastmlr.testing._ops import OPS
from fastmlr.testing._subjects import instruction_sets


def pytest_addoption(parser):
    parser.addoption("--backends", default="cpu,reference", help="those that the op tests run on")
    parser.addoption("--device", default="cpu", help="where the op tests put their tensors")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for an interpreter or a sanitizer")
    config.addinivalue_line("markers", "kernels_only: a promise that the reference is exempt from")
    if "triton" in config.getoption("backends") and config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backends").split(",")
        chosen = [subject for name in names for subject in instruction_sets(name)]
        ids = [subject.instruction_set or subject.backend for subject in chosen]
        metafunc.parametrize("backend", chosen, ids=ids, indirect=True)


def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)


def _applies(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backend = parameters["backend"].backend if "backend" in parameters else None
    if backend in routing.INSTALLED:
        return OPS[parameters.get("op") or item.module.OP].gpu_backend == backend
    return not (backend == "reference" and item.get_closest_marker("kernels_only"))


@pytest.fixture
def backend(request):
    with request.param.selected():
        yield request.param.backend


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    np.random.seed(0)  # scikit-learn's checks draw from it


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("FASTMLR_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public test data in {folder}; set FASTMLR_DATA")
    return folder
