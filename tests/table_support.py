"""Helpers for the tests of the tabular readers."""

from types import SimpleNamespace

import numpy as np
from scipy import sparse


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def names(features, labels):
    return SimpleNamespace(feature_names=features.split(), label_names=labels.split())


def assert_holds(table, x, y, known=True):
    """The values, and the types that every table promises."""
    np.testing.assert_array_equal(dense(table.X), np.float32(x), strict=True)
    np.testing.assert_array_equal(dense(table.Y), np.int32(y), strict=True)
    expected = np.broadcast_to(np.bool_(known), table.Y.shape)
    np.testing.assert_array_equal(table.known, expected, strict=True)
    assert (len(table.feature_names), len(table.label_names)) == (len(x[0]), len(y[0]))
    for matrix in (table.X, table.Y):
        if not isinstance(matrix, np.ndarray):
            assert isinstance(matrix, sparse.csr_array)
            assert matrix.has_canonical_format
            assert matrix.indices.dtype == np.int32
            assert matrix.data.all()


def assert_same(table, other):
    assert_holds(table, dense(other.X), dense(other.Y), other.known)
    assert (table.feature_names, table.label_names) == (other.feature_names, other.label_names)


def signs(labels):
    """Each row of a `LabelMatrix`: + for a positive, - for a negative and ? for an unknown one."""
    marks = np.where(labels.known.toarray(), "-", "?")
    return list(map("".join, np.where(labels.positives.toarray(), "+", marks)))
