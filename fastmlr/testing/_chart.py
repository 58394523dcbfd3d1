"""A bar chart of speed-ups."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def draw_speed_ups(
    series: Mapping[str, Mapping[str, float]],
    path: Path,
    measure: str = "speed-up over the best PyTorch form",
) -> None:
    """Each series, such as a function or a processor, maps its rows' names to their speed-ups."""
    rows = list(dict.fromkeys(row for bars in series.values() for row in bars))
    height = 0.8 / max(len(series), 1)
    figure = Figure(figsize=(9, 1.4 + len(rows) * (0.1 + 0.17 * len(series))), layout="constrained")
    axes = figure.subplots()
    first_bars = []  # one of each series, for the legend
    for place, speed_ups in enumerate(series.values()):
        middles = [rows.index(row) - 0.4 + (place + 0.5) * height for row in speed_ups]
        bars = axes.barh(middles, list(speed_ups.values()), height)
        first_bars.append(bars[0])
        axes.bar_label(bars, fmt=lambda x: f"{x:.1f}×" if x >= 0.95 else f"{x:.2g}×", padding=3)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(measure)
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        figure.legend(first_bars, list(series), loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
