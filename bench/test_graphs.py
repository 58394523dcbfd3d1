"""The graph ops on real label matrices. A miss is recorded, and then fails."""

import json
import lzma
import time

import numpy as np
import pytest
import torch
from measuring import CPU, DATA, extra_megabytes
from op_tables import FLOOR, meets_target
from scipy import sparse

import fastmlr
from fastmlr.data import load_tabular
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.propagate import cases
from fastmlr.testing._measure import measure

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"no public data in {DATA}")


@pytest.fixture(scope="module")
def citeulike():
    """A problem on ML-GCN's graph: label i reads the labels j with P(j given i) ≥ 0.4."""
    labels = sparse.csr_array(load_tabular(DATA / "xmc/citeulike/train.txt.xz").Y, dtype=np.float64)
    both = (labels.T @ labels).tocoo()
    kept = both.data / labels.sum(axis=0)[both.row] >= 0.4

    class Citeulike(cases.PropagateProblem):
        def make_edges(self, n, k):
            return torch.tensor(both.row[kept]).long(), torch.tensor(both.col[kept]).long()

    return Citeulike


@pytest.mark.parametrize("options", ["leaky", "leaky transposed", "", "transposed"])
def test_citeulike(options, citeulike, record, monkeypatch):
    monkeypatch.setattr(cases, "LARGEST_DENSE", 0)  # with 0.08% of all edges, it only takes time
    target = 1.5 if "leaky" in options else FLOOR
    case = Case({"n": 8311, "k": 6, "d": 256}, "cooccurrence", tuple(options.split()), target)
    row = measure(citeulike, case, CPU, torch.float32, compiled=True, seconds=3).record()
    record("citeulike", [row | {"options": options}])
    assert meets_target(row), f"{row['speed_up']:.2f}×"


def test_the_memory_of_a_cooccurrence_prior(record):
    with lzma.open(DATA / "text/finna/train.jsonl.xz", "rt", encoding="utf-8") as lines:
        rows = [json.loads(line)["labels"] for line in lines]
    columns, offsets = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    labels = sparse.csr_array((np.ones(len(columns)), columns, offsets))
    graphs, began = [], time.perf_counter()
    used = extra_megabytes(lambda: graphs.append(fastmlr.cooccurrence_prior(labels, 32)))
    work = "`cooccurrence_prior` of finna: {:,} rows, {:,} labels, k=32".format(*labels.shape)
    seconds = time.perf_counter() - began
    record("graph-memory", [{"work": work, "MB": round(used), "target": 300, "seconds": seconds}])
    assert used <= 300

    for label in range(0, labels.shape[1], 997):
        counts = (labels[:, [label]].T @ labels).toarray()[0]
        counts[label] = np.inf
        assert graphs[0].indices[label].tolist() == np.argsort(-counts, kind="stable")[:32].tolist()
