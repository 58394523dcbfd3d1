"""The real launcher, bindings and kernels in the emulator, and faults that this must catch."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from cuda_kernels import emulation
from cuda_kernels.branches import BRANCHES, NAMED
from cuda_kernels.building import ROOT
from support import assert_same_bits, small_problem

from fastmlr import smacof
from fastmlr.ops import smacof as smacof_module
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.dcca_penalty import cuda as dcca_cuda
from fastmlr.ops.smacof_stress import cuda as stress_cuda
from fastmlr.testing._ops import OPS


def launches(emulator):
    return emulator.log[: emulator.launches]


def test_the_shared_op_tests(host_build):
    plugin = "-p", "cuda_kernels.emulation", f"--emulated-cuda={host_build.path}"
    chosen = "tests/ops", "--backends=cuda", "-k", "cuda", "-m", "not large"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *plugin, *chosen],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50


@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_the_grids_and_that_the_order_of_their_blocks_changes_no_bit(branch, emulator, monkeypatch):
    problem = branch.problem(monkeypatch, "cpu")
    forward = problem.step(problem.ours("cuda"))
    assert tuple(launch.blocks for launch in launches(emulator)) == branch.blocks
    assert {launch.stream for launch in launches(emulator)} == {emulation.STREAM}
    # An H100's multiprocessor has 228 KB for three blocks, and keeps 1 KB for each.
    assert max(launch.shared_bytes for launch in launches(emulator)) <= 75 << 10
    assert emulator.device == problem.upstream.get_device()
    emulator.reverse_blocks = True
    assert_same_bits(problem.step(problem.ours("cuda")), forward)


def test_two_hundred_points_fill_an_h100(emulator):
    problem = OPS["smacof_stress"](Case({"n": 200, "m": 128}))
    problem.step(problem.ours("cuda"))
    assert launches(emulator)[1].blocks >= emulation.PROCESSORS


def test_smacof_waits_once_in_sixteen_iterations_and_stops_at_the_same_one(emulator, monkeypatch):
    points = torch.randn(9, 2)
    truth = smacof(torch.cdist(points, points), eps=1e-3, backend="cpu")
    reading = mock.Mock(wraps=smacof_module._read)
    monkeypatch.setattr(smacof_module, "_read", reading)
    ours = smacof(torch.cdist(points, points), eps=1e-3, backend="cuda")
    assert (ours[2], reading.call_count) == (truth[2], 1)
    assert 2 < ours[2] < 16
    torch.testing.assert_close(ours[0], truth[0], atol=1e-4, rtol=0)


def hollow(*shape, dtype=torch.float32, device=None):
    """A tensor of any size in a few bytes, for a call that ends before a kernel runs."""
    return torch.zeros((), dtype=dtype).expand(*shape)


class WorkspaceRequestError(Exception):
    pass


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *((op, (1, n, m)) for op in ("stress", "dcca") for n in (3000, 10**6) for m in (2, 2000)),
        *((op, (10**5, 3, 5)) for op in ("stress", "dcca")),
        ("stress", (1, 16_384, 64)),
        ("dcca", (1, 2000, 10**6)),
    ],
    ids=str,
)
def test_the_workspace_is_linear(op, shape, emulator, monkeypatch):
    def allocate(*sizes, dtype, device):
        if dtype == torch.uint8:
            raise WorkspaceRequestError(*sizes)
        return hollow(*sizes)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(routing, "_forced_route", "fused")
    x = hollow(shape)
    launch = {
        "stress": lambda: stress_cuda.smacof_stress(x, hollow(shape[1], shape[1]), None, True),
        "dcca": lambda: dcca_cuda.dcca_penalty(x, x, 1, True, True),
    }
    with pytest.raises(WorkspaceRequestError) as request:
        launch[op]()
    assert request.value.args[0] <= 5 * x.nbytes + 64e6


@pytest.mark.parametrize(
    "name",
    [
        "smacof_stress: narrow, split",
        "smacof_stress: large tiles, split",
        "dcca_penalty: large tiles, wide",
    ],
)
def test_every_failed_runtime_call_raises(name, emulator, monkeypatch):
    problem = NAMED[name].problem(monkeypatch, "cpu")
    problem.step(problem.ours("cuda"))
    for call in range(1, emulator.calls + 1):
        emulator.calls, emulator.failing_call = 0, call
        with pytest.raises(RuntimeError, match=r"CUDA kernel (stress|dcca)_\w+: invalid argument"):
            problem.step(problem.ours("cuda"))


def test_too_large_a_grid_raises(emulator, monkeypatch):
    monkeypatch.setattr(torch, "empty", hollow)
    monkeypatch.setattr(routing, "_forced_route", "fused")
    x = hollow(2**32 + 1, 1, 1)
    with pytest.raises(RuntimeError, match="split the batch"):
        dcca_cuda.dcca_penalty(x, x, 0.5, False, False)


def assert_caught(problem):
    assert max(problem.errors(problem.ours("cuda")).values()) > 1e-4


def test_swapped_arguments_are_caught(emulator, monkeypatch):
    stress = stress_cuda.smacof_stress
    monkeypatch.setattr(
        stress_cuda, "smacof_stress", lambda z, a, b, gradient: stress(z, b, a, gradient)
    )
    assert_caught(small_problem("smacof_stress"))


def test_a_fault_in_a_kernel_is_caught(host_build, tmp_path, monkeypatch):
    faulty = host_build.with_fault(tmp_path, "dcca.cu", "(i == j ? 1 : 2)", "1")
    emulation.emulate(monkeypatch, faulty.path)
    assert_caught(NAMED["dcca_penalty: small tiles, tall"].problem(monkeypatch, "cpu"))
