"""The convergence plot."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastmlr._core.storage import replacing

_TITLES = {"loss": "DCSPE loss per batch", "held_out_micro_f1": "held-out Micro-F1 of the head"}


def draw_curves(history: list[dict[str, float]], path: Path) -> None:
    names = [name for name in _TITLES if any(name in record for record in history)]
    figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        points = [(record["epoch"], record[name]) for record in history if name in record]
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.set(title=_TITLES[name], xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=130)
