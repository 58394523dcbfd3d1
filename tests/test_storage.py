import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastmlr import store


def save(folder, value=1.0, version=1, name="model", **description):
    tensors = {"weight": torch.full((2, 3), value)}
    store.save(folder, "toy", version, {"value": value} | description, tensors, name)


def saved_value(folder, name="model"):
    description, tensors = store.load(folder, "toy", 1, name)
    assert (tensors["weight"] == description["value"]).all()
    return description["value"]


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def test_round_trip_of_shared_strided_and_empty_tensors(tmp_path):
    base = torch.randn(4, 6, requires_grad=True)
    tensors = {"a": base, "b": base, "c": base.T, "d": base.bfloat16(), "e": torch.zeros(0).long()}
    folder = str(tmp_path / "runs [1]" / "é")
    store.save(folder, "toy", 1, {"names": ["música"]}, tensors)
    description, loaded = store.load(folder, "toy", 2)
    assert (description["names"], description["format_version"]) == (["música"], 1)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_saving_again_removes_only_its_own_old_file(tmp_path):
    (tmp_path / "model-20240101.safetensors").write_text("the user's")
    save(tmp_path, 5.0, name="checkpoint")
    save(tmp_path, 1.0)
    _, before = store.load(tmp_path, "toy", 1)
    save(tmp_path, 2.0)
    assert (saved_value(tmp_path), saved_value(tmp_path, "checkpoint")) == (2, 5)
    assert len(files(tmp_path)) == 5
    assert (tmp_path / "model-20240101.safetensors").exists()
    assert (before["weight"] == 1).all()


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_failed_write_leaves_the_old_save_and_nothing_else(tmp_path, monkeypatch, suffix):
    save(tmp_path, 1.0)
    before, replace = files(tmp_path), Path.replace

    def fail(source, target):
        if target.suffix == suffix and target.parent == tmp_path:
            raise OSError("No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path, 2.0)
    assert saved_value(tmp_path) == 1
    assert files(tmp_path) == before


def test_description_that_is_not_json_leaves_the_old_save(tmp_path):
    save(tmp_path, 1.0)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="JSON"):
        save(tmp_path, 2.0, loss=float("nan"))
    assert saved_value(tmp_path) == 1
    assert files(tmp_path) == before


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
def test_both_files_get_the_usual_permissions(tmp_path):
    save(tmp_path)
    (tmp_path / "plain").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    save(tmp_path)
    store.write_json(tmp_path / "figures.json", 1)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    (tmp_path / "link").symlink_to("figures.json")
    save(tmp_path, 2.0)
    store.write_json(tmp_path / "link", 2)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert (tmp_path / "figures.json").read_text() == "2\n"


def test_another_programs_model_json_is_not_replaced(tmp_path):
    (tmp_path / "model.json").write_text('{"format": "layers-model"}')
    with pytest.raises(FileExistsError, match=r"not a fastmlr model.*move it"):
        save(tmp_path)
    assert files(tmp_path) == ["model.json"]
    assert "layers-model" in (tmp_path / "model.json").read_text()


def test_newer_version_and_other_kind_are_refused(tmp_path):
    save(tmp_path, version=2)
    with pytest.raises(ValueError, match=r"format version 2.*up to 1; upgrade"):
        store.load(tmp_path, "toy", 1)
    with pytest.raises(ValueError, match="must hold a dcspe model, got a toy one"):
        store.load(tmp_path, "dcspe", 2)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("kept", [0, 9, -3, None], ids=["empty", "start", "cut", "missing"])
def test_damaged_file_is_named(tmp_path, pattern, kept):
    save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(FileNotFoundError if kept is None else ValueError, match=path.name):
        saved_value(tmp_path)


@pytest.mark.parametrize(
    "content", [[], {"kind": "toy"}, {"kind": "toy", "format_version": "1", "tensors": "a"}]
)
def test_other_json_is_refused(tmp_path, content):
    (tmp_path / "model.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="not a fastmlr model"):
        store.describe(tmp_path)


def test_zeroed_weights_are_refused(tmp_path):
    store.save(tmp_path, "toy", 1, {}, {"weight": torch.ones(4096)})
    (path,) = tmp_path.glob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-8192] + bytes(4096) + content[-4096:])
    with pytest.raises(ValueError, match=f"{path.name} is damaged: its checksum"):
        store.load(tmp_path, "toy", 1)


def test_deeply_nested_json_is_refused(tmp_path):
    (tmp_path / "model.json").write_text("[" * 200_000)
    with pytest.raises(ValueError, match="is damaged"):
        store.describe(tmp_path)


def test_saves_and_loads_at_once_always_find_a_whole_model(tmp_path):
    def save_and_load(value):
        save(tmp_path, float(value))
        return [saved_value(tmp_path) for _ in range(5)]

    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(save_and_load, range(60)))) == 60
    assert len(files(tmp_path)) == 2
