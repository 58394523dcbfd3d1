import re
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from table_support import assert_holds, names

from fastmlr.data import load_tabular
from fastmlr.data.names import numbered


@pytest.mark.parametrize(
    "text",
    [
        "2 3 2\n0,1 0:1\n 2:0.5",
        "\ufeff# note\n\n2\t3\t2\r\n\r\n1, 0,1\t0:1 # note\r\n\r\n2:5e-1 1:0\r\n\r\n",
        "0,1 0:1\n\n 2:0.5\n",
        "0.0,+1 0:1\n 2:0.5",
        "2 3\n0.,1.00 0:1\n 2:0.5",
        "0,1 qid:4 0:1\n 2:0.5 0:0",
    ],
)
@pytest.mark.filterwarnings("ignore:.*qid")
def test_rows_in_any_spelling(load, text):
    table = load("toy.txt", text)
    assert_holds(table, [[1, 0, 0], [0, 0, 0.5]], [[1, 1], [0, 0]])
    assert (table.feature_names, table.label_names) == (["0", "1", "2"], ["0", "1"])


def test_header_counts_empty_rows_and_unused_columns(load):
    table = load("toy.txt", "4 2 3\n1\n\n 0:2\n \n\n")
    assert_holds(table, [[0, 0], [0, 0], [2, 0], [0, 0]], [[0, 1, 0]] + [[0, 0, 0]] * 3)


@pytest.mark.parametrize("zero_based", [False, True])
def test_reads_what_scikit_learn_writes(tmp_path, zero_based):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(20, 6)).round(), random.integers(2, size=(20, 4))
    path = str(tmp_path / "toy.svm")
    dump_svmlight_file(x, y, path, multilabel=True, zero_based=zero_based, comment="toy")
    assert_holds(load_tabular(path), x, y)


def test_training_file_decides_where_counting_starts(load):
    from_zero, from_one = load("a.txt", "0,2 0:1 2:1"), load("b.txt", "1,2 1:1 2:1")
    assert (from_one.feature_names, from_one.label_names) == (["1", "2"], ["1", "2"])
    assert_holds(load("c.txt", "1 1:5", like=from_zero), [[0, 5, 0]], [[0, 1, 0]])
    assert_holds(load("c.txt", "1 1:5", like=from_one), [[5, 0]], [[1, 0]])
    assert_holds(load("c.txt", "1 2 2\n1 1:5", like=from_zero), [[0, 5, 0]], [[0, 1, 0]])


def test_unseen_indices_are_left_out_with_a_warning(load):
    with pytest.warns(UserWarning, match="training data lacks") as caught:
        table = load("toy.txt", "1,7 0:3 2:5 9:1", like=names("1 2", "0 1"))
    assert_holds(table, [[0, 5]], [[0, 1]])
    assert [str(x.message).rpartition(": ")[2] for x in caught] == ["'0', '9'", "'7'"]


@pytest.mark.parametrize("text", ["1:5", "1 2 0\n 1:5"])
def test_file_without_labels_loads_only_like_another(load, text):
    assert_holds(load("toy.txt", text, like=names("0 1", "a b")), [[0, 5]], [[0, 0]], False)
    with pytest.raises(ValueError, match="has no labels"):
        load("toy.txt", text)


def test_named_training_columns_need_a_header_of_the_same_sizes(load):
    like = names("x y", "a")
    assert_holds(load("toy.txt", "1 2 1\n0 1:5", like=like), [[0, 5]], [[1]])
    for text in ("0 1:5", "1 3 1\n0 1:5"):
        with pytest.raises(ValueError, match="numbers its features"):
            load("toy.txt", text, like=like)


def test_plus_and_minus_one_are_one_label(load):
    table = load("toy.txt", "+1 1:5\n-1 1:6\n")
    assert_holds(table, [[5], [6]], [[1], [0]])
    assert_holds(load("toy.txt", "-1 1:6\n", like=table), [[6]], [[0]])


@pytest.mark.parametrize("labels", ["2 3\n0:1 2:1.00\n\n", "2 3\n0,2\n\n"])
def test_features_and_labels_in_two_files(load, tmp_path, labels):
    features, x, y = "2 2\n1:5\n0:6\n", [[0, 5], [6, 0]], [[1, 0, 1], [0, 0, 0]]
    (tmp_path / "trn_lbl_mat.txt").write_text(labels)
    assert_holds(table := load("trn_ft_mat.txt", features), x, y)
    assert_holds(load("new.txt", features, like=table), x, [[0] * 3] * 2, False)
    with pytest.raises(ValueError, match=r"features alone; give labels \(--labels\)"):
        load("new.txt", features)
    assert_holds(load("new.txt", features, labels=tmp_path / "trn_lbl_mat.txt"), x, y)
    with pytest.raises(ValueError, match=r"holds labels; name .*trn_ft_mat\.txt"):
        load("trn_lbl_mat.txt", labels)
    with pytest.raises(ValueError, match="have the 1 rows"):
        load("trn_ft_mat.txt", "1 2\n1:5")


def test_a_split_chooses_rows_of_the_data_beside_it(load):
    with pytest.raises(FileNotFoundError, match=r"toy_data\.txt"):
        load("toy_tstSplit.txt", "1")
    load("Toy_data.txt", "3 1 2\n0 0:1\n1 0:2\n 0:3\n")
    with pytest.warns(UserWarning, match="first split, and left out 1 more"):
        assert_holds(load("toy_tstSplit.txt", "3 1\n2 3\n"), [[3], [2]], [[0, 0], [0, 1]])
    with pytest.raises(ValueError, match="line 2: a row's number must be from 1 to 3"):
        load("toy_trSplit.txt", "1\n0\n")


def test_training_data_of_an_absurd_width_is_refused(load):
    like = SimpleNamespace(feature_names=numbered(10**10), label_names=["0"])
    with pytest.raises(ValueError, match="at most 5,000,000"):
        load("toy.txt", "0 1:5", like=like)


def test_extreme_sizes_stay_sparse(load):
    table = load("toy.txt", "20000 1 500000\n" + "499999 0:1\n" * 20000)
    assert (table.Y.shape, table.Y.nnz, table.known.strides) == ((20000, 500000), 20000, (0, 0))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("cat 0:1", "a row must be like"),
        ("0 1 0:1", "a row must be like"),
        ("-2 0:1", "a row must be like"),
        ("1.5 0:1", "a row must be like"),
        ("-1 0:1", "the label -1 counts only"),
        ("0 0:1 2", "must be index:number, got '2'"),
        ("0 0:1,5", "must be index:number, got '0:1,5'"),
        ("0 1:1 1:2", "feature 1 is given twice"),
        ("0 0:1e99", "must be finite"),
        ("0 3:1", "feature 3 is past the header's 3 features"),
        ("2 0:1", "label 2 is past the header's 2 labels"),
        ("0 5000000:1", "an index must be between"),
        ("0 99999999999999999999:1", "an index must be between"),
        ("99999999999999999999 0:1", "an index must be between"),
    ],
)
def test_bad_row_is_named(load, row, cause):
    with pytest.raises(ValueError, match=f"toy.txt, line 4: .*{re.escape(cause)}"):
        load("toy.txt", f"3 3 2\n0 0:1\n\n{row}\n1 1:1")


@pytest.mark.parametrize("header", ["99999999999 3 2", "2 99999999999 2", "2 3 5000001"])
def test_absurd_header_is_refused_before_any_row(load, header):
    with pytest.raises(ValueError, match=r"line 1: the header claims .* the limits"):
        load("toy.txt", header + "\nnot a row")


@pytest.mark.parametrize("rows", [0, 1, 3, 2_000_000_000])
def test_wrong_count_of_rows(load, rows):
    with pytest.raises(ValueError, match=f"line 1: the header claims {rows} rows, but 2 follow"):
        load("toy.txt", f"{rows} 3 2\n0 0:1\n1 1:1\n")
