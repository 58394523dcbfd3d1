import bz2
import gzip
import importlib
import lzma
import random
import re
import sys

import numpy as np
import pytest
from table_support import assert_holds, assert_same, dense, names

import fastmlr
from fastmlr.data import load_tabular

HEADER = "@relation 'a -C 1'\n@attribute l {0,1}\n@attribute x real\n@attribute 'c d' {u,'v w'}\n"
SAMPLES = {
    "dense.arff": HEADER + "@data\n1,2.5,u\n0,?,'v w' % note\n?,1e3,u\n",
    "sparse.arff": HEADER + "@data\n{0 1,1 2.5}\n{}\n{0 ?, 2 'v w'}\n",
    "xmc.txt": "3 4 2\n0,1 0:1 3:2.5\n 2:0.5\n1\n",
    "libsvm.txt": "1,2 1:1 3:2.5\n 2:0.5 # note\n1 3:1 1:-2\n",
    "commas.csv": 'l,x,c\n1,2.5,u\n0,,"v, w"\n?,1e3,u\n',
    "semicolons.csv": "Title\nl;x;c\nyes;2,5;u\nno;NA;v\n;7;u\n",
}
TRIALS = 200
PIECES = [*",;:{}'\"\\%#?@-.e019 \t\n\r\0\x1eé٣²", "nan", "inf", "1e99", "9" * 25, "@data", ""]


def options(name):
    return {"labels": 1} if "csv" in name else {}


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
@pytest.mark.parametrize("name", ["dense.arff", "xmc.txt", "commas.csv"])
def test_compressed_files(load, name, suffix, module):
    packed = module.compress(SAMPLES[name].encode())
    assert_same(
        load(name + suffix, packed, **options(name)), load(name, SAMPLES[name], **options(name))
    )
    for damaged in (packed[:-9], packed[:12] + bytes(len(packed))):
        with pytest.raises(ValueError, match=f"{name}{suffix} is damaged or cut short"):
            load(name + suffix, damaged, **options(name))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_fuzzed_file_loads_soundly_or_is_refused_by_name(load, name):
    like = load(name, SAMPLES[name], **options(name))
    chance, outcomes = random.Random(name), set()
    for trial in range(TRIALS):
        text = SAMPLES[name]
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(PIECES) + text[at + chance.choice([0, 0, 1, 2, 9]) :]
        try:
            table = load(name, text, **({"like": like} if trial % 2 else options(name)))
        except ValueError as error:
            outcomes.add("refused")
            if name not in str(error):
                raise
        else:
            outcomes.add("loaded")
            x, y = dense(table.X), dense(table.Y)
            assert_holds(table, x, (y == 1) & table.known, table.known)
            assert len(x) == len(y) <= len(re.split("[\r\n]", text))
            assert not np.isinf(x).any()
    assert outcomes == {"loaded", "refused"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("toy.arff", "@relation é".encode("latin-1"), "must be saved as UTF-8"),
        ("toy.csv", "a,b\n1,0".encode("utf-16"), "must be saved as UTF-8"),
        ("toy.xlsx", b"PK", "save it as CSV"),
        ("toy.txt", b"\n", "has no rows"),
    ],
)
def test_unreadable_file(load, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load(name, content)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("path", 3),
        ("labels", 1.5),
        ("labels", True),
        ("labels", [0, 1]),
        ("labels", "a"),
        ("like", "train.txt"),
        ("like", names("", "a")),
        ("like", names("x", "a a")),
    ],
)
def test_wrong_argument_is_named(tmp_path, name, value):
    (tmp_path / "toy.txt").write_text(SAMPLES["xmc.txt"])
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\S* must"):
        load_tabular(**{"path": tmp_path / "toy.txt", name: value})


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.arff"):
        load_tabular(tmp_path / "absent.arff")


def test_imports_without_the_vision_extra(monkeypatch):
    monkeypatch.delattr(fastmlr, "data")
    for name in list(sys.modules):
        if name.startswith("fastmlr.data"):
            monkeypatch.delitem(sys.modules, name)
    extra = "open_clip", "timm", "torchvision", "transformers", "accelerate"
    for name in [*extra, *(name for name in sys.modules if name.partition(".")[0] in extra)]:
        monkeypatch.setitem(sys.modules, name, None)
    assert importlib.import_module("fastmlr.data").load_tabular is not load_tabular
