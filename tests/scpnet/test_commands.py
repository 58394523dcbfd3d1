import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import cli, run_python
from trainer_support import FIGURES

import fastmlr
from fastmlr import terminal
from fastmlr.cli import main

# Dies without any clean-up, between the tensors and the JSON of its second checkpoint.
KILLED_WHILE_SAVING = """
import os, signal
from fastmlr import cli
from fastmlr.store import folder
write = folder.write_json
def write_or_die(path, content):
    if len(content["history"]) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, content)
folder.write_json = write_or_die
cli.main()
"""
WITHOUT_VISION = """
import sys
for name in ("accelerate", "open_clip", "timm", "torchvision", "transformers"):
    sys.modules[name] = None
import fastmlr.cli
fastmlr.DCSPE, fastmlr.data.load_tabular, fastmlr.nn.SPLCLoss
sys.stderr = sys.stdout
try:
    fastmlr.cli.main(["train", "scpnet", "list.txt", "--out", "model"])
except SystemExit as stop:
    print(stop.code)
"""


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert stop.value.code == code, output.err
        return output.err if code else output.out

    return command


@pytest.fixture
def train(backbones, photo_list):
    return ["train", "scpnet", photo_list, "--val", photo_list, "--backbone", backbones["vit"]]


def test_train_evaluate_and_predict(run, train, backbones, photo_list, tmp_path):
    out = tmp_path / "run"
    train += ["--epochs=2", "--single-positive", "--set", "gcn_depth=2", "--out", out]
    run(*train)
    figures = json.loads((out / "metrics.json").read_text())
    assert all(0 <= figures[name] <= 1 for name in ("map", "zero_shot_map", "micro_f1"))
    assert Image.open(out / "curves.png").width > 500
    assert fastmlr.SCPNet.load(out).settings["gcn_depth"] == 2

    moved = shutil.copy(photo_list, tmp_path)
    report = tmp_path / "report.json"
    run("evaluate", out, moved, "--images", photo_list.parent, "--per-class", "--json", report)
    evaluated = json.loads(report.read_text())
    assert evaluated.pop("per_class")["traffic light"]["ap"] is None
    assert list(evaluated) == FIGURES
    del figures["zero_shot_map"]  # a figure of the model before training, which is not saved
    assert evaluated == pytest.approx(figures)
    rows = csv.DictReader(
        run("predict", out, photo_list.parent, "--top=2", "--format=csv").splitlines()
    )
    assert len(list(rows)) == 2 * 13
    assert "holds no images" in run("predict", out, backbones["vit"], code=2)


def test_out_is_replaced_only_when_asked(run, train, tmp_path):
    out = tmp_path / "run"
    train += ["--epochs=1", "--out", out]
    run(*train)
    figures = json.loads((out / "metrics.json").read_text())
    before = (out / "model.json").read_text()
    assert "--overwrite" in run(*train, code=2)
    assert "made with seed 0" in run(*train, "--resume", "--seed=1", code=2)
    assert (out / "model.json").read_text() == before
    (out / "model.json").unlink()
    assert "unfinished run" in run(*train, code=2)
    run(*train, "--resume")
    assert json.loads((out / "metrics.json").read_text()) == figures
    (out / "checkpoint.json").unlink()
    assert "already holds a model" in run(*train, "--resume", code=2)
    run(*train, "--overwrite", "--seed=1")
    assert fastmlr.SCPNet.load(out).settings["seed"] == 1


def test_resume_after_a_kill_gives_the_same_model(run, train, photos, tmp_path):
    train += ["--epochs=3", "--batch-size=6", "--unlisted=negative", "--keep-fraction=0.7", "--out"]
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, *train, tmp_path / "killed"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert len(json.loads((tmp_path / "killed/checkpoint.json").read_text())["history"]) == 1
    run(*train, tmp_path / "killed", "--resume")
    run(*train, tmp_path / "whole")
    resumed, whole = (fastmlr.SCPNet.load(tmp_path / name) for name in ("killed", "whole"))
    assert resumed.history_ == whole.history_
    np.testing.assert_array_equal(resumed.predict_proba(photos), whole.predict_proba(photos))
    assert len([*tmp_path.glob("killed/checkpoint-*")]) == 1


def test_neighbours_and_names_that_stay_text(run, backbones, photos, tmp_path):
    names = ["red", "[bold]green", "=blue", "x\x1b[2Jy"]
    prior = np.array([[1, 3, 1, 1]] * 4)
    renamed = fastmlr.data.ImageSet(photos.paths, names, photos.Y, photos.known)
    model = fastmlr.SCPNet(names, backbone=backbones["vit"], epochs=0, prior=prior)
    model.fit(renamed).save(tmp_path)
    assert run("neighbours", tmp_path, "red", "--top=1").split()[-2:] == [names[1], "0.12000"]
    assert "closest names are ['red'" in run("neighbours", tmp_path, "rad", code=2)
    predict = ["predict", tmp_path, photos.paths[0], "--top=4"]
    rows = csv.DictReader(run(*predict, "--format=csv").splitlines())
    assert {row["label"] for row in rows} == {"red", "[bold]green", "'=blue", r"x\x1b[2Jy"}
    assert "\x1b" not in run(*predict) + run("neighbours", tmp_path, "red")
    assert "absent.jpg does not exist" in run(*predict, "absent.jpg", code=2)


def test_tag_needs_only_names(run, tiny, backbones, photos, photo_list):
    expected = tiny().tag(photos.paths[3], top=4)
    command = ["tag", photos.paths[3], "--backbone", backbones["vit"], "--top=4", "--format=json"]
    for classes in ("red, green,blue,traffic light,", photo_list.with_name("classes.txt")):
        (answer,) = json.loads(run(*command, "--classes", classes))
        assert answer["labels"] == pytest.approx(expected, abs=1e-4)
    assert "absent.txt" in run(*command, "--classes", "absent.txt", code=2)
    assert "at least one name" in run(*command, "--classes", ",", code=2)


def test_one_junk_file_is_named_and_the_rest_are_tagged(tiny, photos, tmp_path, capsys):
    tiny(epochs=0).fit(photos).save(tmp_path / "model")
    good = shutil.copy(photos.paths[0], tmp_path)
    (tmp_path / "junk.jpg").write_text("<html>")
    assert cli("predict", tmp_path / "model", tmp_path, "--format=json") == 2
    output = capsys.readouterr()
    assert [row["input"] for row in json.loads(output.out)] == [good]
    assert f"1 of 2 images is unreadable: {tmp_path / 'junk.jpg'}" in output.err


def test_piped_progress_is_plain_lines(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_A_LINE", 0)
    assert cli(*train, "--epochs=1", "--device=cpu", "--out", tmp_path) == 0
    said = capsys.readouterr().err
    assert "image features: 8/13 after " in said
    assert "epoch 1/1: 1/1 after " in said
    assert not {"\x1b", "\r"} & set(said)


def test_bad_options_stop_before_a_folder_is_made(run, train, tmp_path):
    train += ["--out", tmp_path / "run"]
    assert "choose one" in run(*train, "--single-positive", "--keep-fraction=0.5", code=2)
    assert "preset must be one of 'coco'" in run(*train, "--preset=cocoa", code=2)
    assert "tau must be greater than 0" in run(*train, "--set", "tau=0", code=2)
    assert not (tmp_path / "run").exists()


def test_loads_offline_in_a_new_process_without_its_backbone(backbones, photos, tmp_path):
    backbone = shutil.copytree(backbones["vit"], tmp_path / "backbone")
    model = fastmlr.SCPNet(photos.class_names, backbone=backbone, preset="voc", epochs=1)
    model.fit(photos).save(tmp_path / "model")
    shutil.rmtree(backbone)
    command = [sys.executable, "-m", "fastmlr", "predict", tmp_path / "model", photos.paths[3]]
    output = subprocess.check_output(
        [*command, "--top=4", "--format=json"], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    expected = model.tag(photos.paths[3], top=4)
    assert json.loads(output)[0]["labels"] == pytest.approx(expected, abs=1e-4)


def test_without_the_vision_extra_the_rest_loads_and_scpnet_says_what_to_install():
    assert run_python(WITHOUT_VISION).endswith("pip install 'fastmlr[vision]'\n2\n")
