"""A bar chart of benchmark records."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw_speed_ups(records: list[dict[str, Any]], path: Path) -> None:
    timed = [record for record in records if record["speed_up"]][::-1]
    figure = Figure(figsize=(8, 1 + 0.3 * len(timed)), layout="constrained")
    axes = figure.subplots()
    names = [f"{record['op']}  {record['case']}" for record in timed]
    bars = axes.barh(names, [record["speed_up"] for record in timed])
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed-up over the best PyTorch form")
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
