"""Runs that `fastmlr train dcspe` saves, and what `predict` and `evaluate` then say of a file."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released.objects import FEATURES, LABELS, as_lists, as_texts

import fastmlr.cli

SMALL = ["--epochs", "12", "--batch-size", "30"]
SMALL += [f"--set={x}" for x in ("n_components=3", "hidden_size=8", "n_voters=60")]
RUNS = {
    "table.csv": ["--labels", ",".join(LABELS)],
    "texts.jsonl": ["--text", "body", "--labels", "topics"],
    "numbered.txt": [],
}


def write_files(inputs):
    x, y = np.nan_to_num(inputs["x"]), inputs["y"]
    table = pd.DataFrame(x, columns=FEATURES).assign(colour=np.where(y[:, 0], "red", "blue"))
    table.join(pd.DataFrame(y, columns=LABELS)).to_csv("table.csv", index=False)
    texts = pd.DataFrame({"body": as_texts(x), "topics": as_lists(y, LABELS)})
    texts[texts.body != ""].to_json("texts.jsonl", orient="records", lines=True)
    pairs = (" ".join(f"{place}:{value:.3f}" for place, value in enumerate(row)) for row in x)
    lines = (f"{','.join(a)} {b}\n" for a, b in zip(as_lists(y, "01234"), pairs, strict=True))
    Path("numbered.txt").write_text("60 12 5\n" + "".join(lines))


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        fastmlr.cli.main(list(map(str, arguments)))
    assert not stop.value.code
    return printed.getvalue()


def train(file, out):
    run("train", "dcspe", file, "--test", file, "--out", out, *RUNS[file], *SMALL)


def observe(file, model):
    run("evaluate", model, file, "--json", "figures.json")
    answers = json.loads(run("predict", model, file, "--top", "5", "--format", "json"))
    return {"answers": answers[:5], "figures": json.loads(Path("figures.json").read_text())}
