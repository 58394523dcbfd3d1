import shutil
import sys

import pytest
from cuda_kernels import building, emulation


@pytest.fixture(scope="session")
def emulator_objects(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which(building.COMPILER):
        pytest.skip("the host build of the CUDA kernels needs Linux and g++")
    return building.build_emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def host_build(emulator_objects, tmp_path_factory):
    return building.build_module(tmp_path_factory.mktemp("module"), emulator_objects)


@pytest.fixture
def emulator(host_build, monkeypatch):
    """The controls of the emulator, which now takes backend="cuda" on CPU tensors."""
    controls = emulation.emulate(monkeypatch, host_build.path)
    emulation.spoil_new_memory(monkeypatch)
    return controls


@pytest.fixture
def gpu(request, device, monkeypatch):
    """Where backend="cuda" runs: the GPU with --device=cuda, and otherwise the emulator."""
    if device.type == "cpu":
        request.getfixturevalue("emulator")
    else:
        emulation.spoil_new_memory(monkeypatch)
    return device
