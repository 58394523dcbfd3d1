"""Rewrites the tables of docs/results.md, and the README's headline and chart, from bench/results.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. A function in one of the files
*_tables.py turns its stored numbers into text, as a dict from heading to cell for each row.
"""

import re
from pathlib import Path

import comparison_tables
import gpu_results
import op_tables
import speed_chart
import step_tables
import trainer_tables
from measuring import load

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
RESULTS = ROOT / "docs" / "results.md"
MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- end -->)", re.DOTALL)
TABLES = op_tables.TABLES | step_tables.TABLES | trainer_tables.TABLES | comparison_tables.TABLES


def markdown(name):
    if name in gpu_results.TABLES:
        runs = gpu_results.runs()
        if not (rows := gpu_results.TABLES[name](runs)):
            return ""
    elif name in op_tables.SIDE_BY_SIDE:
        runs = op_tables.runs(name)
        rows = op_tables.SIDE_BY_SIDE[name](runs)
    elif runs := op_tables.runs(name):  # a folder, with a file for each processor
        rows = [
            {"processor": op_tables.processor(run)} | row
            for run in runs
            for row in TABLES[name](run["rows"])
        ]
    else:
        runs = [load(name)]
        rows = TABLES[name](runs[0]["rows"])
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings)]
    lines += [["" if row.get(key) is None else str(row[key]) for key in headings] for row in rows]
    machines = "<br>".join(
        f"{x['gpu'] + ', ' if 'gpu' in x else ''}"
        f"{x['processor']}, {x['instruction set']}, {x['threads']} threads, torch {x['torch']}, "
        f"fastmlr {x['fastmlr']}"
        for x in (run["hardware"] for run in runs)
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n<sub>{machines}</sub>\n"


def with_tables(text):
    return MARKED.sub(lambda match: match[1] + markdown(match[2]) + match[3], text)


def with_headline(text):
    labels = step_tables.TARGET_LABELS
    rows = [x for run in op_tables.runs("steps") for x in run["rows"] if x["labels"] == labels]

    def span(rival, digits):
        found = [row[rival] / row["fastmlr"] for row in rows]
        return " to ".join(dict.fromkeys(f"{x:.{digits}f}×" for x in (min(found), max(found))))

    return HEADLINE.sub(
        f"With {labels:,} labels on a CPU, that layer's sampled training step is "
        f"**{span('plain', 0)} as fast** as `nn.Linear` with AdamW, and\n"
        f"{span('hand-sampled', 1)} as fast as the same sampling in plain PyTorch "
        "([method and processors](docs/results.md#whole-steps)).\n",
        text,
    )


if __name__ == "__main__":
    README.write_text(with_headline(README.read_text("utf-8")), "utf-8")
    RESULTS.write_text(with_tables(RESULTS.read_text("utf-8")), "utf-8")
    speed_chart.draw(ROOT / "docs" / "speed.png")
    comparison_tables.draw_chart(ROOT / "docs" / "latent-sizes.png")
