import re

import pytest
from numpy import nan
from table_support import assert_holds, names

MEKA = """@relation 'toy: -C 2'
@attribute a {0,1}
@attribute b {0,1}
@attribute x numeric
@attribute y numeric
@data
"""
XML = """<labels xmlns="http://mulan.sourceforge.net/labels">
<label name="y"><label name="b"/></label></labels>"""


def arff(*attributes, rows, relation="toy -C 1"):
    declared = "".join(f"@attribute {attribute}\n" for attribute in attributes)
    return f"@relation '{relation}'\n{declared}@data\n{rows}"


@pytest.mark.parametrize(
    "rows",
    [
        "{ 1 1, 3 0.5 }\n{}",
        "{3 .5,1 '1'} % note\n\n% another\n{ }\n",
        "0,1,0,0.5\n{0 0}",
        "0, '1', 0, \"5e-1\" % it's, fine\r\n0,0,0,0,\r\n",
        "0\t1\t0\t0.5\n0 0 0 0",
    ],
)
def test_rows_in_any_spelling(load, rows):
    assert_holds(load("toy.arff", MEKA + rows), [[0, 0.5], [0, 0]], [[0, 1], [0, 0]])


def test_headers_in_any_spelling(load):
    text = """\ufeff% comment
    @RELATION "toy: -C -1 -split-number 3"
    @Attribute c { 0, 1 }
    @attribute c1{0,1} % comment
    @ATTRIBUTE\tlegs INTEGER [0,9]
    @attribute 'it\\'s, 5% {a}' REAL
    @attribute "two words"{'x, y', "50%", it's}
    @attribute m\\'usica {no,YES}
    @DATA % comment
    1,0,4,2.5,'x, y',YES
    0,1,2,-1,it's,no"""
    table = load("toy.txt", text)
    assert_holds(table, [[1, 0, 4, 2.5, 1, 0, 0], [0, 1, 2, -1, 0, 0, 1]], [[1], [0]])
    assert table.feature_names[3:6] == ["it's, 5% {a}", "two words=x, y", "two words=50%"]
    assert table.label_names == ["m\\'usica"]


def test_omitted_nominal_is_its_first_value(load):
    text = arff("l {1,0}", "f {1,0}", "g {2,5}", "c {red,blue}", rows="{}\n{0 0,1 0,2 5,3 blue}\n")
    table = load("toy.arff", text + "{0 1,3 red}\n{0 ?,1 ?,3 ?}")
    x = [[1, 2, 1, 0], [0, 5, 0, 1], [1, 2, 1, 0], [nan, 2, nan, nan]]
    assert_holds(table, x, [[1], [0], [1], [0]], [[1], [1], [1], [0]])
    assert table.feature_names == ["f", "g", "c=red", "c=blue"]


@pytest.mark.parametrize("row", ["?,1,?,2", "{0 ?,1 1,2 ?,3 2}"])
def test_question_marks(load, row):
    assert_holds(load("toy.arff", MEKA + row), [[nan, 2]], [[0, 1]], [[0, 1]])


def test_text_and_dates_are_left_out_with_a_warning(load):
    text = arff(
        "l numeric", "note string", "day date 'yyyy, MM'", "x real", rows="1,'a,b','2024, 01',3"
    )
    with pytest.warns(UserWarning, match="left out .*'note', 'day'"):
        assert_holds(load("toy.arff", text), [[3]], [[1]])


def test_nominal_attribute_past_the_limit_is_left_out(load):
    levels = ",".join(f"v{place}" for place in range(1001))
    with pytest.warns(UserWarning, match="over 1000 values: 'c'"):
        table = load("toy.arff", arff("l real", f"c {{{levels}}}", "x real", rows="1,v7,3"))
    assert_holds(table, [[3]], [[1]])


def test_xml_is_found_beside_the_file(load, tmp_path):
    text = MEKA.replace(": -C 2", "-weka.filters.Remove -C 1") + "1,0,3,1"
    with pytest.raises(ValueError, match="does not say which attributes are labels"):
        load("toys-train.arff", text)
    (tmp_path / "toy.xml").write_text("<labels><label name='a'/></labels>")
    (tmp_path / "Toys.XML").write_text(XML)
    for table in (
        load("toys-train.arff", text),
        load("other.arff", text, labels=tmp_path / "Toys.XML"),
        load("toy.arff", text, labels=str(tmp_path / "Toys.XML")),
    ):
        assert_holds(table, [[1, 3]], [[0, 1]])
        assert table.label_names == ["b", "y"]


def test_mekas_options_count_only_after_the_colon(load, tmp_path):
    def labels(relation, **options):
        text = MEKA.replace("toy: -C 2", relation) + "1,0,1,1"
        return load("toy.arff", text, **options).label_names

    assert labels("r-weka.filters.Remove-R1: -C 1") == labels("r -C 3:-C 1") == ["a"]
    with pytest.raises(ValueError, match="does not say"):
        labels("set -c2")
    (tmp_path / "toy.xml").write_text(XML)
    assert labels("set -c2") == labels("set -C 2") == ["b", "y"]
    with pytest.raises(ValueError, match=r"choose different labels; give labels .*toy.xml or as 1"):
        labels("set: -C 1")
    assert labels("set: -C 1", labels="1") == ["a"]


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (XML[:-4], "not valid XML.*line 2"),
        (XML.replace('"b"', '"c"'), "names 'c', but .* has no such column"),
        ("<labels><label/></labels>", "must have a name"),
        ("<labels/>", "names no column"),
    ],
)
def test_bad_xml(load, tmp_path, xml, cause):
    (tmp_path / "toy.xml").write_text(xml)
    with pytest.raises(ValueError, match=f"toy.xml.*{cause}"):
        load("toy.arff", MEKA.replace("-C 2", "") + "1,0,3,1")


@pytest.mark.parametrize("row", ["green,3,1,2\nblue,4,0,1", "{1 3,2 1,3 2}\n{0 blue,1 4}"])
def test_like_matches_columns_and_levels_by_name(load, row):
    text = arff("Colour {green,blue}", "x numeric", "b {0,1}", "n {1,2}", rows=row)
    table = load("toy.arff", text, like=names("x n=1 n=2 n=3 colour=red colour=blue", "a b"))
    assert_holds(table, [[3, 0, 1, 0, 0, 0], [4, 1, 0, 0, 0, 1]], [[0, 1], [0, 0]], [0, 1])


def test_like_tells_of_extra_missing_and_changed_columns(load):
    with pytest.warns(UserWarning, match="training data lacks: 'a', 'b', 'y'"):
        assert_holds(load("toy.arff", MEKA + "{2 7}", like=names("x", "c")), [[7]], [[0]], False)
    with pytest.raises(ValueError, match="is missing features of the training data: 'z'"):
        load("toy.arff", MEKA + "{}", like=names("x z", "a"))
    with pytest.raises(ValueError, match="'x' must be nominal"):
        load("toy.arff", MEKA + "{}", like=names("x=red", "a"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,1,2", "must have 4 values, got 3"),
        ("0,1,2,3,{5}", "row weights"),
        ("{0 1},{5}", "row weights"),
        ("0,2,2,3", "'b' must be one of '0', '1' or ?, got '2'"),
        ("0,1,two,3", "'x' must be a number or ?, got 'two'"),
        ("0,1,,3", "'x' must be a number or ?, got ''"),
        ("0,1,2,1e99", "'y' must be finite"),
        ("{3 inf}", "'y' must be finite"),
        ("{4 1}", "index 4 is past the last attribute"),
        ("{-1 1}", "must be 'index value'"),
        ("{2}", "must be 'index value'"),
        ("{2 1,2 3}", "each index once"),
        ("{2 1,3 4", "must end at its }"),
    ],
)
def test_bad_row_is_named(load, row, cause):
    with pytest.raises(ValueError, match=f"toy.arff, line 13: .*{re.escape(cause)}"):
        load("toy.arff", MEKA + "0,0,0,0\n\n" * 3 + row + "\n1,1,1,1" * 3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x numeric", "x y numeric", "line 4: the type must be"),
        ("x numeric", "x relational", "line 4: the type must be"),
        ("x numeric", "x", "line 4: an attribute needs a name and a type"),
        ("x numeric", "a numeric", "line 4: two columns are named 'a'"),
        ("b {0,1}", "b {0,0}", "line 3: a nominal attribute needs distinct values"),
        ("@data", "", "line 7: expected @relation"),
        ("@data\n0,1,2,3", "", "no @data line"),
        ("0,1,2,3", "", "no rows"),
        ("-C 2", "-C 3", "line 7: label 'x' must be 0, 1 or missing, got 2"),
        ("-C 2", "-C 99999999999", "has 4 columns, so the count of labels"),
    ],
)
def test_bad_header_is_named(load, old, new, cause):
    with pytest.raises(ValueError, match=f"toy.arff.*{cause}"):
        load("toy.arff", (MEKA + "0,1,2,3").replace(old, new))


def test_long_file_keeps_its_rows_and_line_numbers(load):
    padding = " " * 2**20
    text = MEKA + f"0,1,{padding}2,3\n" * 2 + "{0 1}\n"
    assert_holds(load("toy.arff", text), [[2, 3], [2, 3], [0, 0]], [[0, 1], [0, 1], [1, 0]])
    with pytest.raises(ValueError, match="line 10: index 9"):
        load("toy.arff", text + "{9 1}")
