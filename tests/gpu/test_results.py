"""From a GPU report's timings to the routing table, bench/results and the docs' tables."""

import json
import math
import tarfile

import gpu_results
import gpu_rows
import pytest
import report

from fastmlr.ops._runtime import gpu_settings
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.testing._ops import OPS

CARD = {"gpu": "A Made-up Card", "compute capability": "9.0"}


@pytest.fixture
def tuning():
    pytest.importorskip("triton")
    import gpu_tuning

    return gpu_tuning


def test_every_gpu_crossover_can_be_measured_and_the_table_names_no_other():
    figures = {op: set(x) for (op, backend), x in CROSSOVERS.items() if backend != "cpu"}
    assert {op: set(OPS[op].ladders) for op in OPS if OPS[op].ladders} == figures
    for op in figures:
        for ladder in OPS[op].ladders.values():
            assert set(ladder[:2]) <= set(OPS[op].routes[OPS[op].gpu_backend])
            assert list(ladder.rungs) == sorted(ladder.rungs)
    for table in gpu_settings.TUNED.values():
        assert all(set(x) <= figures[op] for op, x in table.get("crossovers", {}).items())


@pytest.mark.parametrize(
    ("upper_seconds", "reasoned", "figure"),
    [
        ((2, 0.5, 0.4), 1000, 20),
        ((0.99, 3, 0.5), 5, 80),  # a narrow win does not outweigh a wide loss
        ((2, 2, 2), 50, 160),
        ((2, 2, 2), math.inf, math.inf),
        ((0.5, 0.5, 0.5), math.inf, 5),
    ],
)
def test_a_crossover_is_the_cut_that_loses_the_least(upper_seconds, reasoned, figure, tuning):
    seconds = {value: (1, x) for value, x in zip((10, 40, 160), upper_seconds, strict=True)}
    assert tuning.crossover(seconds, reasoned) == figure


def test_a_setting_must_gain_enough_and_lose_nowhere(tuning):
    usual, lucky, uneven, unfit = [1, 1], [0.99, 0.99], [0.2, 1.2], [None, 0.1]
    assert tuning.best_setting([usual, lucky, uneven, unfit]) == 0
    assert tuning.best_setting([usual, uneven, [0.8, 1]]) == 2


def test_rows_are_saved_as_they_finish_and_only_a_failed_one_is_run_again(tmp_path):
    path = tmp_path / "rows.jsonl"
    jobs = {"a": dict, "b": lambda: 1 / 0, "c": lambda: {"before": path.read_text().count("\n")}}
    assert not gpu_rows.run(jobs.items(), path)
    assert gpu_rows.run((jobs | {"b": dict}).items(), path)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert ([row["job"] for row in rows], rows[1]["before"]) == (["a", "c", "b"], 1)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_results, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(gpu_results, "TUNED_FILE", tmp_path / "committed.json")
    gpu_results.TUNED_FILE.write_text('{"sm_80": {}}')

    def publish(stage, row, card=CARD):
        (folder := tmp_path / stage).mkdir()
        machine = gpu_rows._hardware.describe(gpu_rows.DEVICE) | card
        (folder / f"{stage}.jsonl").write_text(json.dumps(row | {"hardware": machine}))
        (folder / "tuned.json").write_text('{"sm_90": {"launches": {"pack_rows": {"warps": 4}}}}')
        with tarfile.open(folder / "gpu-report-1.tar.gz", "w:gz") as packed:
            for path in folder.glob("*.json*"):
                packed.add(path, path.name)
        return gpu_results.publish(folder)

    return publish


def test_reports_become_results_tables_and_the_routing_table(publish):
    row = {"op": "sasc", "case": "n=8", "dtype": "float32", "ours": {"median": 0.002}}
    row |= {"replayed": {"ours": {"median": 0.001}}, "roofline_seconds": 0.0005}
    publish("bench", row | {"speed_up": 3, "speed_up_replayed": 5})
    publish("large", row | {"case": "n=80", "speed_up": 12, "speed_up_replayed": None})
    publish("step", dict(gpu_rows.step())["100000 float32"]())
    assert "| float32, `RowAdam` |" in report.markdown("gpu-steps")
    path = publish("dcspe", {"work": "fit", "ours": 1, "rival": "the CPU", "plain": 4})
    assert path.name == "a-made-up-card.json"
    assert "| `sasc` | n=8 | 1 | 50% | 3.0× / 5.0× |" in report.markdown("gpu-ops")
    assert "| all | 6.0× / 5.0× |" in report.markdown("gpu-summary")
    assert "| fit | 1000 | the CPU | 4.0× |" in report.markdown("gpu-trainers")
    table = json.loads(gpu_results.TUNED_FILE.read_text())
    assert table == {"sm_80": {}, "sm_90": {"launches": {"pack_rows": {"warps": 4}}}}


def test_a_rehearsal_is_not_published(publish):
    with pytest.raises(ValueError, match="one kind of GPU, got a rehearsal"):
        publish("bench", {}, card={"gpu": None})
    assert not gpu_results.FOLDER.exists()
