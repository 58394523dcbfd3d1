import numpy as np
import pytest
from scipy import sparse

from fastmlr.backends import cpu
from fastmlr.ops.radii import hamming_radii


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("n", "labels", "share", "k"),
    [(2, 1, 0.5, 1), (70, 64, 0.5, 69), (65, 65, 0.1, 3), (600, 200, 0.01, 10), (513, 130, 0.9, 1)],
)
def test_equals_a_search_of_all_pairs(n, labels, share, k, instruction_set, monkeypatch):
    monkeypatch.setenv("FASTMLR_CPU_ISA", instruction_set)
    sets = (np.random.default_rng(n).random((n, labels)) < share).astype(float)
    distances = sets @ (1 - sets).T + (1 - sets) @ sets.T
    np.fill_diagonal(distances, np.inf)
    assert (
        hamming_radii(sparse.csr_array(sets), k).tolist() == np.sort(distances)[:, k - 1].tolist()
    )
