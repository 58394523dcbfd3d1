"""Takes a GPU report into bench/results/gpu and the routing table, and makes its tables."""

import argparse
import json
import re
import tarfile
from pathlib import Path
from statistics import geometric_mean

from measuring import RESULTS, milliseconds, ratio

FOLDER = RESULTS / "gpu"  # a file for each kind of card
TUNED_FILE = Path(__file__).parents[1] / "fastmlr" / "ops" / "_runtime" / "tuned.json"
OP_STAGES, TRAINER_STAGES = ("bench", "large", "compiled"), ("dcspe", "scpnet")
COLUMNS = "float32", "bfloat16", "float32, compiled rivals"


def publish(report):
    """Replaces the card's rows of each stage that the report has. Returns the card's file.

    `report` is an archive, or a folder whose newest archive is meant.
    """
    archives = sorted(report.glob("gpu-report-*.tar.gz"), key=lambda path: path.stat().st_mtime)
    with tarfile.open(archives[-1] if archives else report) as packed:
        files = {x.name: packed.extractfile(x).read() for x in packed if x.isfile()}
    stages = {
        name.removesuffix(".jsonl"): [json.loads(line) for line in text.splitlines()]
        for name, text in files.items()
        if name.endswith(".jsonl")
    }
    machines = [row.pop("hardware") for rows in stages.values() for row in rows]
    names = {machine.get("gpu") for machine in machines}
    if len(names) != 1 or None in names:
        found = ", ".join(sorted(name or "a rehearsal" for name in names)) or "no rows"
        raise ValueError(f"{report} must hold the rows of one kind of GPU, got {found}")
    path = FOLDER / f"{'-'.join(re.findall(r'[a-z0-9]+', names.pop().lower()))}.json"
    earlier = _read(path)["rows"] if path.exists() else []
    rows = [row for row in earlier if row["stage"] not in stages]
    rows += [{"stage": stage} | row for stage, own in stages.items() for row in own]
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    FOLDER.mkdir(exist_ok=True)
    path.write_text(
        f'{{"hardware": {json.dumps(machines[-1])},\n"rows": [\n{lines}\n]}}\n', "utf-8"
    )
    architecture = f"sm_{machines[-1]['compute capability'].replace('.', '')}"
    if tuned := json.loads(files.get("tuned.json", "{}")).get(architecture):
        table = _read(TUNED_FILE) | {architecture: tuned}
        TUNED_FILE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n", "utf-8")
    return path


def _read(path):
    return json.loads(path.read_text("utf-8"))


def runs():
    return [_read(path) for path in sorted(FOLDER.glob("*.json"))]


def _card(run, runs):
    return {"card": run["hardware"]["gpu"]} if len(runs) > 1 else {}


def _column(row):
    return "float32, compiled rivals" if row["stage"] == "compiled" else row["dtype"]


def _gains(rows):
    """Eagerly, and as CUDA graphs: geometric means."""
    both = ([row[x] for row in rows if row[x]] for x in ("speed_up", "speed_up_replayed"))
    return " / ".join(ratio(geometric_mean(x)) for x in both if x)


def _grouped(runs, key):
    """For each card and key, the rows of each column."""
    groups = {}
    for run in runs:
        for row in sorted(run["rows"], key=lambda row: row.get("op", "")):
            if row["stage"] in OP_STAGES:
                name = *_card(run, runs).values(), *key(row)
                groups.setdefault(name, {x: [] for x in COLUMNS})[_column(row)].append(row)
    return groups


def summary(runs):
    groups = _grouped(runs, lambda row: [f"`{row['op']}`"]) | _grouped(runs, lambda _: ["all"])
    return [
        {"op": ", ".join(name)} | {x: _gains(rows) for x, rows in columns.items()}
        for name, columns in groups.items()
    ]


def ops(runs):
    def figures(columns):
        row = (columns["float32"] or next(filter(None, columns.values())))[0]
        best = min(row["ours"]["median"], row["replayed"].get("ours", row["ours"])["median"])
        share = f"{row['roofline_seconds'] / best:.0%}"
        gains = {x: _gains(rows[:1]) for x, rows in columns.items()}
        return {"ms": milliseconds(best), "roofline": share} | gains

    return [
        {"op": ", ".join(name[:-1]), "case": name[-1]} | figures(columns)
        for name, columns in _grouped(runs, lambda row: [f"`{row['op']}`", row["case"]]).items()
    ]


def steps(runs):
    def time_of(row, name):
        return milliseconds(row["times"][name]["median"]) if name in row["times"] else None

    return [
        {
            **_card(run, runs),
            "labels × width": "{n:,} × {d}".format(**row["setting"]),
            "weights, optimiser": "{dtype}, `{optimiser}`".format(**row["setting"]),
            "ms": time_of(row, "fastmlr"),
            "ms as a CUDA graph": time_of(row, "fastmlr, captured"),
            "hand-sampled, ms": time_of(row, "hand-sampled"),
            "plain, ms": time_of(row, "plain"),
            "peak GB": row["peak_gpu_bytes"] and f"{row['peak_gpu_bytes'] / 1e9:.1f}",
        }
        for run in runs
        for row in run["rows"]
        if row["stage"] == "step"
    ]


def trainers(runs):
    return [
        {
            **_card(run, runs),
            "work": row["work"],
            "ms": milliseconds(row["ours"]),
            "rival": row["rival"],
            "over the rival": ratio(row["plain"] / row["ours"]),
        }
        for run in runs
        for row in run["rows"]
        if row["stage"] in TRAINER_STAGES
    ]


TABLES = {"gpu-steps": steps, "gpu-summary": summary, "gpu-ops": ops, "gpu-trainers": trainers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "report", type=Path, help="the archive of tools/gpu_report.py, or its folder"
    )
    try:
        print(f"Wrote {publish(parser.parse_args().report)}")
    except (OSError, ValueError, tarfile.TarError) as error:
        parser.error(str(error))
