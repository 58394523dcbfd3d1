import pytest
from scipy import sparse

from fastmlr.ops.hamming_radii import hamming_radii

OP = "hamming_radii"


def test_known_radii(backend):
    sets = sparse.csr_array([[1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]])
    assert hamming_radii(sets, 1, backend=backend).tolist() == [1, 1, 1, 1]
    assert hamming_radii(sets, 3, backend=backend).tolist() == [3, 4, 4, 3]


def test_a_stored_zero_is_no_member(backend):
    sets = sparse.csr_array(([1, 0, 1, 0], [0, 1, 0, 2], [0, 2, 3, 4]))  # {0}, {0} and {}
    assert hamming_radii(sets, 1, backend=backend).tolist() == [0, 0, 1]
    assert sets.nnz == 4


def test_sets_that_are_all_empty(backend):
    assert hamming_radii(sparse.csr_array((3, 70)), 2, backend=backend).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("array", "index"), [("indices", 3), ("indices", -1), ("indptr", 4)])
def test_an_overwritten_index_is_refused(array, index):
    sets = sparse.eye_array(3, format="csr")
    getattr(sets, array)[1] = index
    with pytest.raises(ValueError, match="an index outside"):
        hamming_radii(sets, 1, backend="cpu")
