import json

import numpy as np
import pytest
from support import cli


def test_suggest_ranks_the_labels_that_a_list_leaves_out(
    tiny, photos, photo_list, tmp_path, capsys
):
    model = tiny(epochs=0).fit(photos)
    model.save(tmp_path)
    assert cli("suggest", tmp_path, photo_list, "--top", 4, "--format", "json") == 0
    scores = np.where(photos.Y, 0, model.predict_proba(photos))
    found = json.loads(capsys.readouterr().out)
    rows = [list(map(str, photos.paths)).index(x["input"]) for x in found]
    theirs = scores[rows, [photos.class_names.index(x["label"]) for x in found]]
    assert theirs == pytest.approx(np.sort(scores.ravel())[:-5:-1], rel=1e-5)
    assert theirs == pytest.approx([x["score"] for x in found], abs=1e-4)
    assert cli("suggest", tmp_path, photo_list, "--text", "body") == 2
