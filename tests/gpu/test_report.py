"""tools/gpu_report.py: its runner on stand-in commands, and the commands that it plans."""

import json
import sys
from pathlib import Path

import pytest
import typer

from fastmlr.cli import app
from fastmlr.testing._ops import OPS

if sys.platform != "linux":
    pytest.skip("the GPU report is for Linux", allow_module_level=True)

ROOT = Path(__file__).parents[2]
RESULT = (
    "import json, sys; "
    "json.dump({'hardware': 'card', 'results': [sys.argv[1]]}, open(sys.argv[-1], 'w'))"
)


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    import gpu_report

    return gpu_report


@pytest.fixture
def run(tool, tmp_path):
    """Whether the stages passed, and each step's result in the summary."""

    def run(*stages, chosen=None, title="title"):
        chosen = chosen or [stage.name for stage in stages]
        good = tool.report(stages, chosen, title, tmp_path / "scratch", tmp_path / "out")
        rows = (tmp_path / "out" / "summary.md").read_text().splitlines()[4:]
        return good, {cells[1]: cells[2] for cells in (row.split(" | ") for row in rows)}

    return run


def python(code, *arguments):
    return [sys.executable, "-S", "-c", code, *arguments]


def test_it_carries_on_past_a_failure_and_joins_the_results(tool, run, tmp_path):
    broken = tool.Step("broken", python("raise SystemExit('the cause')"))
    first, second = (tool.Step(name, python(RESULT, name)) for name in "ab")
    assert run(
        tool.Stage("build", 3600, [broken]),
        tool.Stage("check", 3600, [first, broken, second], at_once=True, writes_json=True),
    ) == (False, {"broken": "failed", "a": "passed", "b": "passed"})
    assert "the cause\n\n" in (tmp_path / "out" / "build.log").read_text()
    joined = json.loads((tmp_path / "out" / "check.json").read_text())
    assert (joined["hardware"], sorted(joined["results"])) == ("card", ["a", "b"])


def test_an_unavailable_tool_is_not_run_and_leaves_no_old_result(tool, run, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("check.json", "check.jsonl"):
        (tmp_path / "out" / name).touch()
    steps = [
        tool.Step("absent", ["no-such-tool"], missing="not on PATH"),
        tool.Step("refusing", python("raise SystemExit('Not this card')"), refusal="Not this card"),
    ]
    results = {"absent": "not run", "refusing": "not run"}
    assert run(tool.Stage("check", 3600, steps, writes_json=True)) == (True, results)
    assert not list((tmp_path / "out").glob("check.json*"))


def test_a_hung_stage_is_stopped_and_leaves_the_others_their_time(tool, run, monkeypatch):
    monkeypatch.setattr(tool, "GRACE", 0.1)
    hung = tool.Step("hung", ["sh", "-c", "trap '' INT; sleep 3600"])
    assert run(
        tool.Stage("tests", 0.4, [hung, tool.Step("late", ["true"])]),
        tool.Stage("bench", 3600, [tool.Step("next", ["true"])]),
    ) == (False, {"hung": "timed out", "late": "timed out", "next": "passed"})


def test_chosen_stages_add_to_a_report_and_build_only_other_sources(tool, run, tmp_path):
    def stage(name):
        return tool.Stage(name, 3600, [tool.Step(name, ["sh", "-c", f"echo {name} >> {ran}"])])

    ran, stages = tmp_path / "ran", ["build", "tune", "bench"]
    assert run(*map(stage, stages), chosen=["tune"]) == (True, dict.fromkeys(stages[:2], "passed"))
    assert run(*map(stage, stages), chosen=["bench"]) == (True, dict.fromkeys(stages, "passed"))
    run(*map(stage, stages), chosen=["bench"], title="another torch")
    assert ran.read_text().split() == [*stages, "build", "bench"]


def test_the_build_is_imported_and_not_the_checkout_or_an_editable_install(tool, run, tmp_path):
    module = tmp_path / "scratch" / "site" / "fastmlr.py"
    code = f"import fastmlr; assert fastmlr.__file__ == {str(module)!r}"
    steps = [
        tool.Step("install", ["touch", str(module)]),
        tool.Step("import", [sys.executable, "-c", code]),
    ]
    assert run(tool.Stage("build", 3600, steps))[0]


@pytest.mark.parametrize("gpu", [True, False])
def test_the_planned_commands_fit_the_checkout(gpu, tool, tmp_path):
    import gpu_rows

    stages = tool.plan(tmp_path, tmp_path, gpu)
    assert max(x.seconds for x in stages) <= 540 < sum(x.seconds for x in stages) <= 3600
    assert set(tool.OPS) == set(OPS)
    commands, timed = typer.main.get_command(app).commands, {}
    for stage in stages:
        for step in stage.steps:
            if step.command[:3] == tool.FASTMLR:
                name, *arguments = step.command[3:] + ["--json", "file"] * stage.writes_json
                commands[name].make_context(name, arguments)  # raises for an unknown option
            if step.command[:2] == tool.ROWS:
                timed.setdefault(step.command[2], set()).update(step.command[4:])
            paths = [ROOT / word for word in step.command if word.startswith(("tests/", "bench/"))]
            assert all(path.exists() for path in paths)
            if stage.name == "sanitizer":
                for name in step.command[-1].split(" or "):
                    assert f"def {name}" in paths[0].read_text("utf-8")
    assert set(timed) == set(gpu_rows.STAGES)
    assert timed["bench"] == {op for op in OPS if OPS[op].gpu_backend and gpu}


def test_without_nvcc_or_the_sanitizer_the_rest_is_planned(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    stages = tool.plan(tmp_path, tmp_path, True)
    missing = {step.name: step.missing for stage in stages for step in stage.steps}
    assert missing["CUDA ops"] == "nvcc is not on PATH"
    assert missing["memcheck"] == "compute-sanitizer is not on PATH"
    assert missing["Triton ops"] is missing["hardware"] is None
