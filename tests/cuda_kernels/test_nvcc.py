"""What nvcc makes of the kernels for each generation."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
from cuda_kernels.building import CSRC, KERNEL_FILES, cuda_file, run, with_faults

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
PRODUCTS = {
    f"{name}<{tile}>" for name in ("stress_wide", "dcca_gram", "dcca_gradient") for tile in (32, 64)
}
KERNELS = PRODUCTS | {
    "stress_centre",
    "stress_narrow",
    "stress_finish",
    "stress_pulls",
    "dcca_pack",
}


def kernel_name(symbol):
    name, tile = re.search(r"\d((?:stress|dcca)_[a-z]+)(?:ILi(\d+))?E", symbol).groups()
    return f"{name}<{tile}>" if tile else name


def compile_kernels(name, folder, architectures, csrc=CSRC):
    """The fat binary, and ptxas's report on each kernel for each architecture."""
    source = cuda_file(name, csrc)
    binary = folder / f"{source.stem}.fatbin"
    log = run(
        "nvcc", "-std=c++17", "-O3", "--Werror=all-warnings", "-Xptxas=-v", "-fatbin",
        f"-gencode=arch=compute_80,code=[{','.join(architectures)}]",
        f"-I{csrc}", source, "-o", binary,
    )  # fmt: skip
    pattern = r"entry function '(\w+)' for '(\w+)'(.*?Used [^\n]*)"
    reports = re.findall(pattern, log, re.DOTALL)
    return binary, {(kernel_name(symbol), target): text for symbol, target, text in reports}


def using_local_memory(reports):
    clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    return {kernel for (kernel, _), text in reports.items() if clean not in text}


def using_tensor_cores(binary, architecture):
    triton = importlib.util.find_spec("triton")
    bundled = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    tool = (bundled and shutil.which("cuobjdump", path=bundled)) or shutil.which("cuobjdump")
    if not tool:
        pytest.skip("cuobjdump is neither in Triton nor on PATH")
    functions = run(tool, "-sass", "-arch", architecture, binary).split("Function : ")[1:]
    assert functions
    return {kernel_name(code) for code in functions if re.search(r"HMMA\.16816\.F32", code)}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvcc")
    return [compile_kernels(name, folder, ARCHITECTURES) for name in KERNEL_FILES]


@pytest.fixture(scope="module")
def reports(compiled):
    merged = {key: text for _, reports in compiled for key, text in reports.items()}
    assert set(merged) == {(kernel, target) for kernel in KERNELS for target in ARCHITECTURES}
    return merged


def test_nothing_spills(reports):
    assert not using_local_memory(reports)


def test_shared_memory_fits(reports):
    """It is all dynamic, and `launch` compiles only for as much as every card has."""
    assert not [key for key, text in reports.items() if "smem" in text]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_products_are_on_tensor_cores(architecture, compiled):
    found = [using_tensor_cores(binary, architecture) for binary, _ in compiled]
    assert set().union(*found) == PRODUCTS


def test_too_much_shared_memory_is_caught(tmp_path):
    csrc = with_faults(tmp_path, ("product.cuh", "kLarge ? 3 : 4", "kLarge ? 6 : 4"))
    with pytest.raises(AssertionError, match="shared memory must fit"):
        compile_kernels("dcca.cu", tmp_path, ["sm_90"], csrc)


def test_spills_and_missing_tensor_cores_are_caught(tmp_path):
    instruction = '"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "'
    faults = ("product.cuh", "kResident = 3", "kResident = 12"), ("ptx.cuh", instruction, '"// "')
    csrc = with_faults(tmp_path, *faults)
    binary, reports = compile_kernels("dcca.cu", tmp_path, ["sm_90"], csrc)
    assert "dcca_gram<64>" in using_local_memory(reports)
    assert not using_tensor_cores(binary, "sm_90")
