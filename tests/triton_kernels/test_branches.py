"""What the shared op tests do not reach: every launch branch, and the limits of a GPU."""

import pytest
import torch
from ops.test_accuracy import assert_accurate
from support import assert_same_bits, each
from triton_kernels.branches import BRANCHES

from fastmlr import topk_prior
from fastmlr.kernels import prior
from fastmlr.ops._runtime import gpu_selection, gpu_settings, routing, triton
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops._runtime.gpu_sorting import stable_sort
from fastmlr.ops.best_region import triton as best_region_launcher
from fastmlr.ops.linear_loss import triton as linear_loss_launcher
from fastmlr.testing._ops import OPS


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_against_float64(name, device):
    op, case, dtype, route = BRANCHES[name]
    with routing.forcing(route):
        assert_accurate(OPS[op](case, device, dtype), "triton")


@pytest.mark.parametrize("op", ["topk_prior", "nearest"])
def test_a_program_for_each_row_as_on_a_gpu(op, device, monkeypatch):
    monkeypatch.setattr(gpu_selection, "INTERPRETED_ROWS", 1)
    shape = {"n": 5, "d": 3, "k": 3} | ({"queries": 2} if op == "nearest" else {})
    assert_accurate(OPS[op](Case(shape), device), "triton")


@pytest.mark.parametrize("route", ["packed", "vendor"])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("topk_prior", Case({"n": 37, "d": 5, "k": 4})),
        ("linear_topk", Case({"queries": 19, "n": 9, "d": 5, "k": 3}, options=("exclude",))),
    ],
    ids=["topk_prior", "linear_topk"],
)
def test_a_table_in_parts(op, case, route, device, monkeypatch):
    monkeypatch.setattr(gpu_selection, "TABLE_BYTES", 1)
    with routing.forcing(route):
        assert_accurate(OPS[op](case, device), "triton")


@pytest.mark.parametrize("sampling", [{}, {"negatives": 200}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_in_chunks(sampling, dtype, device, monkeypatch):
    monkeypatch.setattr(linear_loss_launcher, "CHUNK_BYTES", 7000)
    case = Case({"batch": 9, "n": 300, "d": 5} | sampling, options=("indices", "known", "weighted"))
    assert_accurate(OPS["linear_loss"](case, device, dtype), "triton")


@pytest.mark.parametrize("options", [(), ("competition",)])
@pytest.mark.parametrize(("batch", "r"), [(5, 7), (2, 37)], ids=["photos", "parts of a photo"])
def test_regions_in_chunks(batch, r, options, device, monkeypatch):
    monkeypatch.setattr(best_region_launcher, "CHUNK_ENTRIES", 1)
    case = Case({"batch": batch, "r": r, "n": 30, "d": 4}, options=options)
    assert_accurate(OPS["best_region"](case, device), "triton")


@pytest.mark.parametrize("count", [0, 1, 17, 290, 8192, 8193])
def test_the_sort_is_stable(count, device):
    keys = torch.randint(-9, 9, (2 * count,), device=device)[::2] << 40
    assert_same_bits(stable_sort(keys), tuple(keys.sort(stable=True)))


@pytest.mark.large
@pytest.mark.parametrize(("op", "case"), each("gpu_only"), ids=str)
def test_sizes_that_need_a_gpu(op, case, device):
    assert_accurate(OPS[op](case, device), "triton")


@pytest.mark.parametrize(
    ("rows", "n", "d", "k"), [(3000, 13_000, 128, 100), (10**5, 10**5, 128, 32), (99, 10**8, 4, 1)]
)
def test_a_table_takes_64_megabytes_or_is_linear_in_n(rows, n, d, k):
    table = gpu_selection.plan_table(torch.empty(rows, d, device="meta"), n, k)
    assert table.workspace.nbytes + table.keys.nbytes <= max(64e6, 2.2 * 4 * n * max(d, 8))
    assert [row for part in table.parts for row in range(rows)[part]] == list(range(rows))


def test_routing_and_launches_read_what_was_measured_on_the_card(device, monkeypatch):
    tuned = {
        "crossovers": {"topk_prior": {"most labels, to slice the depth": 4}},
        "launches": {"cosine_tiles": {"stages": 2}},
    }
    monkeypatch.setitem(gpu_settings.TUNED, gpu_settings.properties(device).architecture, tuned)
    monkeypatch.setattr(triton, "COMPILED", {})
    settings = []
    monkeypatch.setattr(prior.cosine_tiles, "run", lambda *_, **given: settings.append(given))
    monkeypatch.setattr(prior.finish_prior, "run", lambda *_, **__: None)
    for n in (4, 5):
        topk_prior(torch.ones(n, 2, device=device), 2, backend="triton")
    assert [(x["num_warps"], x["num_stages"]) for x in settings] == [(8, 2)]


def test_a_similarity_whose_last_row_lies_past_element_2_to_the_31(device):
    storage = torch.empty(2**31 + 3, dtype=torch.float16, device=device)
    similarity = storage.as_strided((3, 3), (2**30, 1)).copy_(torch.rand(3, 3))
    graphs = [
        topk_prior(x, 3, metric="precomputed", backend="triton")
        for x in (similarity, similarity.contiguous())
    ]
    assert_same_bits(*(graph.to_dense() for graph in graphs))
