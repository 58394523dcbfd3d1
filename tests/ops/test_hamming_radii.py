from scipy import sparse

from fastmlr.ops.hamming_radii import hamming_radii

OP = "hamming_radii"


def test_known_radii(backend):
    sets = sparse.csr_array([[1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]])
    assert hamming_radii(sets, 1, backend=backend).tolist() == [1, 1, 1, 1]
    assert hamming_radii(sets, 3, backend=backend).tolist() == [3, 4, 4, 3]
