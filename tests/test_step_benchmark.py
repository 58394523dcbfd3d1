"""The steps that `fastmlr bench step` and bench/ time do the same work, and ours is checked."""

import json
from dataclasses import replace

import pytest
import torch
from support import assert_near, cli

from fastmlr.ops.update_rows import cpu
from fastmlr.testing import MismatchError, bench_step
from fastmlr.testing._step import STEPS, Setting

SMALL = {"n": 300, "batch": 16, "d": 8, "negatives": 40}


@pytest.mark.parametrize("name", STEPS)
def test_each_step_has_the_plain_ones_gradient_on_average_and_learns(name):
    def mean_gradient(step):
        return sum((step(), step.hidden.grad)[1] for _ in range(256)) / 256

    still = Setting(**SMALL, rate=1e-30)
    assert_near(mean_gradient(STEPS[name](still)), mean_gradient(STEPS["plain"](still)), 0.15)
    step = STEPS[name](replace(still, rate=0.05))
    losses = [step() for _ in range(40)]
    assert losses[0] == pytest.approx(0.73, abs=0.03)
    assert losses[-1] < 0.6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_command_times_the_step_and_leaves_the_random_state(dtype, tmp_path, capsys):
    outputs = "--json", tmp_path / "step.json", "--plot", tmp_path / "new" / "step.png"
    state, shape = torch.get_rng_state(), "n=300,d=8,negatives=20"
    assert cli("bench", "step", "--shape", shape, "--seconds", 0, "--dtype", dtype, *outputs) == 0
    assert "over hand-sampled" in capsys.readouterr().out
    saved = json.loads(outputs[1].read_text())
    ours, plain = (saved["times"][name]["median"] for name in ("fastmlr", "plain"))
    assert saved["speed_ups"]["plain"] == plain / ours
    assert outputs[3].read_bytes().startswith(b"\x89PNG")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_step_that_updates_nothing_is_not_timed(monkeypatch):
    monkeypatch.setattr(cpu, "apply", lambda *_: None)
    with pytest.raises(MismatchError, match="the step was not timed"):
        bench_step(shape=SMALL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--shape", "m=3"], "negatives"), (["sasc"], "takes only"), (["--dtype", "float16"], "16")],
)
def test_bad_arguments(arguments, cause, capsys):
    assert cli("bench", "step", *arguments) == 2
    assert cause in capsys.readouterr().err
