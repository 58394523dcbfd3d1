"""With and without nvcc: the build, the built module, and the ops where it is missing."""

import importlib
import os
import shutil
import subprocess
import sys
import warnings

import pybind11
import pytest
import torch
from cuda_kernels.building import ROOT

from fastmlr import dcca_penalty, smacof_stress
from fastmlr.ops._runtime import routing


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")
def test_an_unusable_nvcc_fails_only_a_build_that_insists_on_it(tmp_path):
    def configure(option):
        settings = f"-DPython_EXECUTABLE={sys.executable}", f"-DFASTMLR_CUDA={option}"
        return subprocess.run(
            [
                "cmake",
                ROOT,
                f"-B{tmp_path}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *settings,
            ],
            env=os.environ | {"CUDACXX": shutil.which("false")},
            capture_output=True,
            text=True,
        )

    automatic, insisting = configure("AUTO"), configure("ON")
    assert automatic.returncode == 0, automatic.stderr
    assert "Building without the CUDA kernels" in automatic.stdout
    assert insisting.returncode != 0
    assert "no working nvcc" in insisting.stderr


@pytest.mark.skipif(not routing.INSTALLED["cuda"], reason="fastmlr was built without nvcc")
def test_the_built_module_raises_the_errors_of_the_real_runtime():
    """A CPU tensor's device is -1, which the runtime refuses, with or without a driver."""
    module = importlib.import_module("fastmlr._cuda")
    x = torch.ones(1, 1)
    with pytest.raises(RuntimeError, match=r"could not launch the CUDA kernel dcca_pack: \w"):
        module.dcca_penalty(0, 1, False, x, x, 0.5, False, False)


@pytest.fixture
def no_module(monkeypatch):
    monkeypatch.setitem(routing.INSTALLED, "cuda", False)
    monkeypatch.setattr(routing, "has_kernels", lambda _: True)
    monkeypatch.setattr(routing, "_warned", set())


def test_without_the_module_both_ops_take_the_reference_after_one_warning(no_module, monkeypatch):
    for name in ("smacof_stress", "dcca_penalty"):
        monkeypatch.setattr(
            f"fastmlr.ops.{name}.reference.{name}", lambda *_, name=name, **__: name
        )
    x = torch.empty(4, 4, device="meta")  # stands for a GPU
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [op(x, x) for op in (smacof_stress, dcca_penalty, smacof_stress)]
    assert results == ["smacof_stress", "dcca_penalty", "smacof_stress"]
    (warning,) = caught
    assert "put nvcc on PATH" in str(warning.message)
    assert warning.filename == __file__


def test_without_the_module_asking_for_it_raises(no_module):
    with pytest.raises(RuntimeError, match="FASTMLR_CUDA=ON"):
        dcca_penalty(torch.ones(2, 2), torch.ones(2, 2), backend="cuda")
