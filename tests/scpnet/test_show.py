"""`fastmlr tag --show`: what is drawn, and where."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import cli

from fastmlr.models.heat_maps import draw_heat_maps


@pytest.fixture
def tag(backbones, photo_list, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["a/x.png", "a/x.jpg", "b/x.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(photo_list.with_name(f"{number + 1}.png")).save(name)

    def run(*arguments):
        backbone = "--backbone", backbones["vit"]
        status = cli("tag", *arguments, "--classes", r"red,$\bad{$,猫", "--top", 3, *backbone)
        return status, *capsys.readouterr()

    return run


def contents(folder):
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*.*")}


def test_equal_names_stay_apart_and_a_broken_photo_costs_only_itself(tag, tmp_path):
    (tmp_path / "b" / "broken.jpg").write_text("no photo")
    status, out, err = tag("a", "b", "--show", "out", "--format", "json")
    assert (status, len(json.loads(out))) == (2, 3)
    assert "broken.jpg" in err
    drawn = contents(tmp_path / "out")
    assert sorted(drawn) == ["a/x.jpg.tags.jpg", "a/x.png.tags.jpg", "b/x.png.tags.jpg"]
    assert len(set(drawn.values())) == 3


def test_a_file_is_replaced_only_if_asked_and_an_input_never(tag, tmp_path):
    shutil.copy("b/x.png", "a/x.png.tags.jpg")
    before = contents(tmp_path)
    for arguments, message in [(["a/x.png"], "--overwrite"), (["a", "--overwrite"], "reads")]:
        status, out, err = tag(*arguments, "--show", "a")
        assert (status, out, contents(tmp_path)) == (2, "", before)
        assert message in err
    assert tag("a/x.png", "--show", "a", "--overwrite")[0] == 0
    assert {x for x, _ in contents(tmp_path).items() ^ before.items()} == {"a/x.png.tags.jpg"}


def test_the_heat_lies_where_the_map_says_on_the_upright_photo(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "its owner"  # stored on its side
    Image.new("RGB", (20, 40), "grey").save(tmp_path / "photo.jpg", exif=exif)
    top_right = np.float32([[[0, 1], [0, 0]]])
    draw_heat_maps(tmp_path / "out.jpg", tmp_path / "photo.jpg", {"dog": 0.9}, lambda *_: top_right)
    sheet = Image.open(tmp_path / "out.jpg")
    assert not sheet.getexif()
    brightness = np.asarray(sheet.convert("L"))[:, sheet.width // 2 :]  # of the second panel
    corners = brightness[np.ix_([30, 180], [30, 370])]  # it is 400 × 200
    assert (corners > 128).tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("count", [0, 40])
def test_any_count_of_tags_on_any_shape(count, tmp_path):
    def locate(_, names):
        assert names == list(tags)[:11]
        return np.zeros((11, 7, 7), np.float32)

    tags = {f"{number}\n\x1b\ud800" + "long" * 30: 0.5 for number in range(count)}
    draw_heat_maps(tmp_path / "out.jpg", Image.new("L", (1, 3000)), tags, locate)
    assert Image.open(tmp_path / "out.jpg").size == ((624, 1750) if count else (212, 442))
