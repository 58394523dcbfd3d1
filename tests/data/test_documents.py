"""`load_text`."""

import gzip
import json

import pytest

from fastmlr.data import load, load_text

TEXTS, LABELS = ["oil, up", "wheat; down"], [["oil", "price"], ["grain"]]
JSONL = (
    '{"text": "oil, up", "labels": ["oil", "price"]}\n{"labels": "grain", "text": "wheat; down"}\n'
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [column.tolist() for column in load_text(path, **options)]

    return write_and_read


def table(*cells):
    return "text,labels\n" + "".join('a,"{}"\n'.format(x.replace('"', '""')) for x in cells)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.txt", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps(list(map(json.loads, JSONL.splitlines())), indent=2)),
        ("a.json.gz", gzip.compress(JSONL.encode())),
        ("a.csv", 'text,labels\n"oil, up",oil;price\nwheat; down,grain\n'),
        ("a.csv", 'News\n\nTags;Text\noil, price;oil, up\n;\ngrain;"wheat; down"\n'),
        ("a.csv", ",text,label\n0,\"oil, up\",\"['oil', 'price']\"\n1,wheat; down,['grain']\n"),
        ("a.txt", "text\tlabels\noil, up\toil | price | oil\nwheat; down\tgrain\n"),
        ("a.train", "__label__oil __label__price oil, up\n\n__label__grain\twheat; down"),
        ("a.csv", "__label__oil,__label__price, oil, up\nwheat; down __label__grain"),
    ],
    ids=range(10),
)
def test_every_format_gives_the_same_rows(name, content, read, tmp_path):
    assert read(name, content) == [TEXTS, LABELS]
    assert list(filter(None, read(name, content, labels=None)[0])) == TEXTS
    assert load(tmp_path / name).schema.kind == "text"


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["a, b;c", "a, b", "", "NA"], {}, [["a, b", "c"], ["a, b"], [], None]),
        (["['a' 'b c']", '["d\\u00e9", "x,y"]', "[]"], {}, [["a", "b c"], ["dé", "x,y"], []]),
        (["[3, 10]", "{4}"], {}, [["3", "10"], ["4"]]),
        (["3 10", "a"], {"separator": " "}, [["3", "10"], ["a"]]),
        (["3 10", "4"], {}, [["3", "10"], ["4"]]),
        (["a\nb", "c"], {}, [["a", "b"], ["c"]]),
        (["a b", "a", "b"], {"separator": ";"}, [["a b"], ["a"], ["b"]]),
        (["a, b", "NA"], {"label_names": ["a, b", "NA"]}, [["a, b"], ["NA"]]),
        (["a new"], {"label_names": ["a", "b"]}, [["a", "new"]]),
    ],
)
def test_a_cell_is_split_into_names(cells, options, expected, read):
    assert read("a.csv", table(*cells), **options)[1] == expected


def test_doubts_are_told(read):
    with pytest.warns(UserWarning, match="one label each: 'deep learning'"):
        assert read("a.csv", table("deep learning", "art"))[1] == [["deep learning"], ["art"]]
    with pytest.warns(UserWarning, match="'Cat' as other spellings of 'cat'"):
        assert read("a.csv", table("Cat", "cat", "cat;dog"))[1][0] == ["cat"]
    with pytest.warns(UserWarning, match="left out columns: 'n'"):
        assert read("a.csv", "n,body,on\n7,a,b", text="body", labels="on") == [["a"], [["b"]]]


def test_no_labels_differs_from_labels_that_are_not_given(read):
    content = '{"text": null, "labels": []}\n{"text": "a"}\n{"text": "b", "labels": [7, " x "]}'
    assert read("a.jsonl", content) == [["", "a", "b"], [[], None, [7, "x"]]]
    assert read("a.txt", "__label__x a\nb") == [["a", "b"], [["x"], None]]


@pytest.mark.parametrize("labels", ["tag_a,tag_b", "tag_*", "-2"])
def test_a_column_of_1_and_0_for_each_label(labels, read, tmp_path):
    content = "id,text,tag_a,tag_b\n7,u,1,yes\n8,v,0,0\n9,w,,\n"
    for options in {"labels": labels}, {}:
        assert read("a.csv", content, **options)[1] == [["tag_a", "tag_b"], [], None]
    (tmp_path / "a.csv").write_text("text,tag_a,tag_b\nu,1,0")  # a model keeps the name
    assert load_text(tmp_path / "a.csv", labels=[labels, "labels"])[1].name == labels
    with pytest.raises(ValueError, match="For columns of 1 and 0, give"):
        read("a.csv", "text,by,tag_a,tag_b\nu,me,1,0")
    with pytest.raises(ValueError, match="line 2: label 'tag_b' must be 0, 1 or missing, got 2"):
        read("a.csv", "text,tag_a,tag_b\nu,1,2\nv,0,1\nw,1,0", labels=labels)


def test_new_texts_need_no_labels(read):
    assert read("a.txt", "oil, up\n\nwheat; down\n", labels=None)[0] == [
        "oil, up",
        "",
        "wheat; down",
    ]
    assert read("a.csv", 'text\n"oil, up"\n"two\nlines"\n', labels=None)[0][1] == "two\nlines"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", JSONL + '{"text": "cut', "line 3: a row must be a whole"),
        ("a.jsonl", JSONL + "[1]", "line 3: a row must be like"),
        ("a.jsonl", JSONL + '{"labels": []}', "line 3: 'text' must be a string"),
        ("a.jsonl", JSONL + '{"text": "", "labels": [["a"]]}', "line 3: a label must be"),
        (
            "a.jsonl",
            '{"text": "", "labels": [0, 1, 0]}\n{"text": "", "labels": [1]}',
            "line 2: list the labels",
        ),
        ("a.jsonl", '{"a": "x", "b": "y", "labels": []}', r"\(--text\) as one of 'a'"),
        ("a.csv", "text,on\na,b", r"\(--labels\) as one or more of 'on'"),
        ("a.csv", "text,labels\nup, down,a", "line 2: more cells than titles"),
        ("a.csv", "text,labels,labels\na,b,c", "two columns are named"),
        ("a.csv", table("scab", "rust", "scab rust"), "line 4: cannot tell"),
        ("a.csv", table("haze road", "clear road", "clear haze"), "line 2: cannot tell"),
        ("a.csv", table("0 1 0", "1 0"), "line 3: list the labels"),
        ("a.csv", "text,labels\n", "no rows"),
        ("a.tsv", 'text\tlabels\n"Up\ta\nA 5" nail\tb\n', "line 2: a quote"),
        ("a.txt", "__label__ oil up", "line 1: a name must follow"),
        ("a.txt", "oil up", "mark each as __label__NAME"),
        ("a.txt", "\n", "no rows"),
        ("a.txt", b"__label__caf\xe9 x", "UTF-8"),
        ("a.xlsx", "", "cannot be read as .xlsx"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(name, content)
