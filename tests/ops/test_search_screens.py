"""On the CPU, no screen changes a bit of what measuring every row gives.

Every instruction set takes part. The baseline has the portable form of the int8 product, so that
runs on any processor.
"""

import pytest
import torch
from support import assert_same_bits

from fastmlr import Codebook, linear_topk, nearest
from fastmlr.ops._runtime import cpu, routing


def normal(n, d):
    return torch.randn(n, d)


def with_holes(n, d):
    rows = normal(n, d)
    rows[2::211, 0], rows[5::223, -1], rows[7::227, 0] = torch.nan, torch.inf, -torch.inf
    return rows


def parallel(n, d):
    """Every row is ± one direction, so the sums of bytes come as near to their limits as can be."""
    return torch.randn(d).sign() * normal(n, 1).sign() * (1 + 1e-3 * normal(n, 1))


def one_level(n, d):
    """All but one of a row's numbers are equal, so all its rounding errors point one way."""
    rows = 0.1 + 0.01 * torch.rand(n, 1).expand(n, d)
    rows[:, 0] = 1 + 0.01 * torch.rand(n)
    return rows * normal(n, 1).sign()


DATA = {
    "normal": normal,
    "duplicates": lambda n, d: normal(20, d)[torch.randint(20, (n,))],
    "tight clusters": lambda n, d: normal(4, d)[torch.randint(4, (n,))] + 1e-4 * normal(n, d),
    "large offset": lambda n, d: normal(n, d) + 1e5,
    "outlier column": lambda n, d: normal(n, d) * torch.tensor([1e3] + [1] * (d - 1)),
    "mixed norms": lambda n, d: normal(n, d) * 10 ** (12 * torch.rand(n, 1) - 6),
    "all of float32's range": lambda n, d: normal(n, d) * 10 ** (80 * torch.rand(n, 1) - 43),
    "near underflow": lambda n, d: normal(n, d) * 1e-22,
    "near overflow": lambda n, d: normal(n, d) * 2e17,
    "NaN and infinity": with_holes,
    "zero rows": lambda n, d: normal(n, d) * (torch.rand(n, 1) < 0.6),
    "all equal": lambda n, d: torch.ones(n, d),
    "ties": lambda n, d: torch.randint(-1, 2, (n, d)).float(),
    "sparse": lambda n, d: normal(n, d).relu() * (torch.rand(n, d) < 0.1),
    "hard only in part": lambda n, d: torch.cat(
        [normal(n // 2, d), torch.ones(n - n // 2, d)]
    ).flip(0),
    "parallel": parallel,
    "one level": one_level,
}
# Queries, n, d and k. With many rows, a screen gives way to the next route on the hardest data.
SHAPES = [(1, 3000, 37, 3), (5, 500, 130, 20), (14, 2500, 2, 9), (20, 400, 70, 4), (9, 2000, 48, 1)]


def search(queries, rows, k, kind, exclude, bias):
    if kind in ("euclidean", "cosine"):
        return nearest(queries, rows, k, metric=kind, exclude=exclude)
    return linear_topk(queries, rows, k, bias=bias if kind == "biased" else None, exclude=exclude)


def assert_all_routes_agree(queries, rows, k):
    """With k = n nothing can be ruled out, on any route."""
    exclude = torch.randint(-1, len(rows), (len(queries), 3))
    bias = torch.randn(len(rows)).masked_fill(torch.rand(len(rows)) < 0.3, -torch.inf)
    for kind in ("euclidean", "cosine", "dot", "biased"):
        book = Codebook(rows, metric="cosine" if kind == "cosine" else "euclidean")
        with routing.forcing("direct"):
            expected = [x[:, :k] for x in search(queries, rows, len(rows), kind, exclude, bias)]
        for route, given in [("direct", rows), ("float32", rows), ("int8", rows), ("int8", book)]:
            with routing.forcing(route):
                values, indices = search(queries, given, k, kind, exclude, bias)
            assert torch.equal(indices, expected[1]), (kind, route, rows.shape)
            assert torch.equal(values.view(torch.int32), expected[0].view(torch.int32))


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", request.param)


@pytest.mark.parametrize("data", DATA)
def test_hard_rows(data, instruction_set):
    for count, n, d, k in SHAPES:
        assert_all_routes_agree(*DATA[data](count + n, d).split([count, n]), k)


@pytest.mark.large
def test_where_subnormal_numbers_are_flushed_to_zero(instruction_set):
    batches = [torch.randn(300, 20) * scale for scale in (1e-38, 1e-22, 1e-19, 1e-15)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the setting is one thread's
    torch.set_flush_denormal(True)
    try:
        for rows in batches:
            assert_all_routes_agree(rows[:9], rows[9:], 5)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@pytest.mark.parametrize("data", ["normal", "duplicates", "NaN and infinity", "hard only in part"])
@pytest.mark.large
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_neither_the_threads_nor_the_other_queries_change_a_bit(data, metric):
    queries, rows = DATA[data](20_500, 33).split([500, 20_000])
    book, before = Codebook(rows, metric=metric), torch.get_num_threads()
    exclude = torch.randint(20_000, (500, 40))
    expected = nearest(queries, book, 7, exclude=exclude)
    try:
        for threads, count in [(1, 1), (3, 9), (8, 3), (5, 500)]:
            torch.set_num_threads(threads)
            found = nearest(queries[:count], book, 7, exclude=exclude[:count])
            assert_same_bits(found, tuple(x[:count] for x in expected))
    finally:
        torch.set_num_threads(before)
