"""What importing costs, how the layers depend on each other, and the kernels' memory."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from measuring import extra_megabytes
from support import run_python

import fastmlr

PACKAGE = Path(__file__).parents[1] / "fastmlr"
LAYERS = [
    {"kernels"},
    {"backends", "reference"},
    {"ops"},
    {"nn", "data", "metrics"},
    {"dcspe", "scpnet", "validation"},
    {"cli"},
]


def test_import_loads_no_heavy_library():
    loaded = run_python("import sys, fastmlr; print(*sys.modules)").split()
    assert not {"open_clip", "sklearn", "triton", "torch._dynamo", "pandas"} & set(loaded)


def test_imports_run_one_way():
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastmlr"):
                for alias in node.names:
                    used = f"{node.module}.{alias.name}".split(".")[1]
                    assert used == own or level.get(used, -1) < level[own], f"{path} uses {used}"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
class TestNothingOfSizeNSquared:
    def test_the_probe_sees_a_square_matrix(self):
        assert extra_megabytes(lambda: torch.ones(6000, 6000)) > 140

    def test_topk_prior(self):
        embeddings = torch.randn(20_000, 16)
        assert extra_megabytes(lambda: fastmlr.topk_prior(embeddings, 32)) < 60

    def test_smacof_stress(self):
        z, dissimilarity = torch.randn(16_384, 64, requires_grad=True), torch.rand(16_384)
        pairs = dissimilarity.expand(16_384, -1)
        assert extra_megabytes(lambda: fastmlr.smacof_stress(z, pairs).backward()) < 100
