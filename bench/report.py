"""Rewrites the docs' tables and the speed chart from bench/results.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. Keys that start with an
underscore are kept as data only.
"""

import json
import re
from pathlib import Path

from fastmlr.testing._chart import draw_speed_ups

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def results(name):
    return json.loads((ROOT / "bench" / "results" / f"{name}.json").read_text("utf-8"))


def markdown(name):
    rows, machine = results(name)["rows"], results(name)["hardware"]
    headings = [key for key in {key: 0 for row in rows for key in row} if key[0] != "_"]
    lines = [headings, ["---"] * len(headings)]
    lines += [["" if row.get(key) is None else str(row[key]) for key in headings] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + (
        f"\n<sub>{machine['processor']}, {machine['instruction set']}, "
        f"threads: {machine['threads']}, torch {machine['torch']}</sub>\n"
    )


def with_tables(text):
    return MARKED.sub(lambda match: match[1] + markdown(match[2]) + match[3], text)


if __name__ == "__main__":
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    if (ROOT / "bench" / "results" / "ops.json").exists():
        records = [row["_record"] for row in results("ops")["rows"]]
        draw_speed_ups(records, ROOT / "docs" / "speed.png")
