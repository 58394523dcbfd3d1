"""The plot of a run, by epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastmlr.store import replacing

History = list[dict[str, float]]  # a record for each epoch, whose "epoch" counts from 1


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Mapping[str, str]  # from a key of the history to its name in the legend
    levels: Mapping[str, float] = field(default_factory=dict)  # dashed lines to compare with


def draw_curves(history: History, panels: Sequence[Panel], path: Path) -> None:
    """Leaves out a panel none of whose keys the history has."""
    from matplotlib.figure import Figure  # here, so that the other commands start without it
    from matplotlib.ticker import MaxNLocator

    recorded = {key for record in history for key in record}
    shown = [panel for panel in panels if recorded & panel.lines.keys()]
    if not shown:
        return
    figure = Figure(figsize=(5 * len(shown), 3.6), layout="constrained")
    for panel, axes in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0], strict=True):
        for key, name in panel.lines.items():
            points = [(record["epoch"], record[key]) for record in history if key in record]
            axes.plot(*zip(*points, strict=True), marker=".", label=name)
        for name, level in panel.levels.items():
            axes.axhline(level, color="grey", linestyle="--", label=name)
        axes.set(title=panel.title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=130)
