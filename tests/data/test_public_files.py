import pytest
from scipy import sparse
from table_support import assert_same

from fastmlr.data import load_tabular


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("pattern", "rows", "features", "labels", "positives"),
    [
        ("mulan/delicious-{}.arff", (12920, 3185), 500, 983, (246088, 60229)),
        ("mulan/bibtex-{}.arff", (4880, 2515), 1836, 159, (11616, 6146)),
        ("mulan/Corel5k-{}-sparse.arff", (4500, 500), 499, 374, (15847, 1763)),
        ("mulan/emotions-{}.arff", (391, 202), 72, 6, (709, 399)),
        ("mulan/flags-{}.arff", (129, 65), 19, 7, (441, 217)),
        ("libsvm/yeast_{}.txt", (1500, 917), 103, 14, (6342, 3899)),
        ("meka/Music.arff", (592,), 71, 6, (1107,)),
        ("meka/Yeast.arff.bz2", (2417,), 103, 14, (10241,)),
        ("meka/Imdb.arff.bz2", (120919,), 1001, 28, (241798,)),
        ("xmc/Bibtex_data.txt.gz", (7395,), 1836, 159, (17762,)),
        ("mat/corel16k1.mat", (13766,), 500, 153, (39353,)),
    ],
)
def test_counts(data_folder, pattern, rows, features, labels, positives):
    table = None
    for split, height, total in zip(("train", "test"), rows, positives, strict=False):
        table = load_tabular(data_folder / pattern.format(split), like=table)
        assert table.X.shape == (height, len(table.feature_names))
        assert len({name.partition("=")[0] for name in table.feature_names}) == features
        assert (table.Y.shape, table.Y.sum()) == ((height, labels), total)
        assert table.known.strides == (0, 0)
        assert table.known[0, 0]


def test_dense_and_sparse_copies_are_equal(data_folder):
    full, packed = (
        load_tabular(data_folder / f"mulan/Corel5k-test{x}.arff") for x in ("", "-sparse")
    )
    assert (sparse.issparse(full.X), sparse.issparse(packed.X)) == (False, True)
    assert_same(packed, full)


def test_file_with_every_label_missing(data_folder):
    music = load_tabular(data_folder / "meka/Music.arff")
    hidden = load_tabular(data_folder / "meka/Music_missing_classes.arff", like=music)
    assert (hidden.X == music.X).all()
    assert not hidden.known.any()
    assert not hidden.Y.any()
