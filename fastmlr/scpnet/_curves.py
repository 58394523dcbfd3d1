"""The plot of a run."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastmlr._core.storage import replacing


def draw_curves(history: list[dict[str, float]], zero_shot_map: float | None, path: Path) -> None:
    panels = 1 if zero_shot_map is None else 2
    figure = Figure(figsize=(5 * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for name in dict.fromkeys(name for record in history for name in record if name != "epoch"):
        points = [(record["epoch"], record[name]) for record in history if name in record]
        if name == "map" and zero_shot_map is not None:
            axes[1].plot(*zip(*points, strict=True), marker=".", label="weight average")
        elif name != "map" and any(value for _, value in points):
            axes[0].plot(*zip(*points, strict=True), marker=".", label=name)
    if zero_shot_map is not None:
        axes[1].axhline(zero_shot_map, color="grey", linestyle="--", label="zero-shot")
    for panel, title in zip(axes, ("weighted loss per image", "validation mAP"), strict=False):
        panel.set(title=title, xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=130)
