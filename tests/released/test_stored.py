"""What users stored with any release opens whole, and computes what it did then."""

import contextlib
import json
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from released import commands, objects, taggers
from released.record import CASES, HERE, plain
from sklearn.base import clone

import fastmlr
from fastmlr.store.migrations.scpnet_pickle import RetiredModule

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.filterwarnings("ignore:training ended below zero-shot"),
    pytest.mark.usefixtures("_among_photos"),
]
ROUNDING = 1e-4


@dataclass(frozen=True)
class Stored:
    release: Path
    name: str

    @property
    def inputs(self):
        with np.load(self.release / "inputs.npz") as arrays:
            return dict(arrays)

    @property
    def expected(self):
        return json.loads((self.release / "expected.json").read_text())[self.name]

    def unpickle(self):
        return pickle.loads((self.release / "pickles" / f"{self.name}.pickle").read_bytes())

    def check(self, value, tolerance=ROUNDING):
        assert [name for name in self.expected["attributes"] if not hasattr(value, name)] == []
        results = plain(CASES[self.name].observe(value, self.inputs))
        assert_holds(results, self.expected["results"], tolerance, self.name)


def assert_holds(actual, expected, tolerance, where):
    """A dictionary may have gained keys. Whatever is not a float must be equal."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{where} has lost {key}"
            assert_holds(actual[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for place, value in enumerate(expected):
            assert_holds(actual[place], value, tolerance, f"{where}[{place}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True), where
    else:
        assert actual == expected, where


def each(pattern):
    found = [Stored(path.parents[1], path.stem) for path in sorted(HERE.glob(f"*/{pattern}"))]
    assert found, f"no release has {pattern}"
    return pytest.mark.parametrize("stored", found, ids=lambda x: f"{x.release.name}-{x.name}")


@pytest.fixture(scope="module")
def _among_photos(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("released")):
        taggers.write_backbone_and_photos()
        yield


@each("pickles/*")
def test_a_pickle_computes_the_same_and_can_be_pickled_again(stored):
    value = stored.unpickle()
    stored.check(value)
    stored.check(pickle.loads(pickle.dumps(value)))


@each("state-dicts/*")
def test_a_state_dict_loads_into_a_new_module_and_an_unpickled_one(stored):
    state = torch.load(stored.release / "state-dicts" / f"{stored.name}.pt")
    # The new module starts with other weights and another graph, so loading has to replace both.
    inputs = stored.inputs
    others = {name: np.roll(inputs[name], 1, axis=0) for name in ("indices", "values", "y")}
    if stored.name == "ROLELoss" and "targets" not in state:  # 0.2.0 did not store its labels
        del others["y"]
    for module in (CASES[stored.name].build(inputs | others), stored.unpickle()):
        module.load_state_dict(state)
        stored.check(module)


@each("pickles/DCSPE-[dp]*")
def test_an_unpickled_dcspe_can_be_saved(stored, tmp_path):
    stored.unpickle().save(tmp_path)
    stored.check(fastmlr.DCSPE.load(tmp_path))


@each("models/DCSPE-*")
def test_a_saved_dcspe_opens(stored):
    stored.check(fastmlr.DCSPE.load(stored.release / "models" / stored.name))


@each("runs/*")
def test_the_commands_give_the_same_answers_from_a_saved_run(stored):
    commands.write_files(stored.inputs)
    (folder,) = (stored.release / "runs").glob(f"{stored.name}.*")
    expected = json.loads((stored.release / "runs.json").read_text())[folder.name]
    printed_digit = 2e-4  # scores are rounded to four places
    assert_holds(commands.observe(folder.name, folder), expected, printed_digit, folder.name)


@each("pickles/DCSPE-*")
def test_an_unpickled_dcspe_refits_like_its_clone(stored):
    model = stored.unpickle().set_params(epochs=2, random_state=1)
    rows, new_x = objects.training_rows(stored.name.rpartition("-")[2], stored.inputs)
    cloned = clone(model)
    assert not hasattr(cloned, "classes_")
    scores = [x.fit(**rows).predict_proba(new_x) for x in (model, cloned)]
    np.testing.assert_array_equal(*scores)
    assert len(model.history_) == 2


@pytest.mark.parametrize("module", ["_towers", "_backbones.small"])
def test_the_small_backbones_tower_is_where_pickles_name_it(module):
    """No pickle here holds one: its ResNet takes 45 MB."""
    assert pickle.loads(f"cfastmlr.scpnet.{module}\nImageNetTower\n.".encode()) is RetiredModule


@each("models/SCPNet-*")
def test_a_saved_scpnet_opens(stored):
    stored.check(fastmlr.SCPNet.load(stored.release / "models" / stored.name, device="cpu"))


@each("models/SCPNet-*")
def test_an_unpickled_scpnet_can_be_saved(stored, tmp_path):
    stored.unpickle().save(tmp_path)
    stored.check(fastmlr.SCPNet.load(tmp_path, device="cpu"))


@each("checkpoints/SCPNet-*")
@pytest.mark.parametrize("pickled", [True, False], ids=["pickled", "the same call"])
def test_an_interrupted_scpnet_run_ends_where_the_whole_one_did(stored, tmp_path, pickled):
    if stored.name == "SCPNet-dualcoop":
        # Older ones resize to other pixels than were recorded, which its scale of 100 magnifies.
        pytest.importorskip("PIL", "13")
    shutil.copytree(stored.release / "checkpoints" / stored.name, tmp_path, dirs_exist_ok=True)
    # Starting over would reach the same model, but would lose this mark.
    checkpoint = json.loads((tmp_path / "checkpoint.json").read_text())
    (first_epoch,) = checkpoint["history"]
    first_epoch["mark"] = 1
    (tmp_path / "checkpoint.json").write_text(json.dumps(checkpoint))

    model = stored.unpickle() if pickled else taggers.tagger(stored.name.partition("-")[2])
    photos = taggers.photos()
    model.fit(photos, photos, checkpoint_dir=tmp_path, resume=True)
    assert [epoch.get("mark") for epoch in model.history_] == [1, None]
    stored.check(model, tolerance=10 * ROUNDING)  # Adam magnifies rounding in small gradients


@each("checkpoints/SCPNet-scpnet")
def test_an_old_scpnet_run_resumes_again_whatever_defaults_are_named(stored, tmp_path):
    shutil.copytree(stored.release / "checkpoints" / stored.name, tmp_path, dirs_exist_ok=True)
    photos, today = taggers.photos(), taggers.tagger("scpnet").settings
    for model in (fastmlr.SCPNet(taggers.CLASSES, **today), taggers.tagger("scpnet")):
        model.fit(photos, photos, checkpoint_dir=tmp_path, resume=True)
        stored.check(model, tolerance=10 * ROUNDING)
