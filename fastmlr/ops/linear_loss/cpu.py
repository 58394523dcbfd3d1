from torch import Tensor

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.label_loss.cpu import flatten
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import REDUCTIONS, Rule

_SKIPPING_SHARES = {
    None: CROSSOVERS["linear_loss", "cpu"]["most non-zero share of a tile to skip the rest"],
    "dense": -1.0,
    "skipping": 1.0,
}


def linear_loss(
    layer: tuple[Tensor, Tensor, Tensor | None],
    weights: tuple[Tensor | None, ...],
    targets: Labels,
    known: Labels,
    rule: Rule,
    reduction: str,
    wanted: tuple[bool, bool, bool],
    buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With a `buffer`, the weight's gradient is added to that."""
    share = _SKIPPING_SHARES.get(routing.forced_route(), _SKIPPING_SHARES[None])
    return module.linear_loss(
        *layer, *weights, *flatten(targets), *flatten(known), *rule, REDUCTIONS.index(reduction),
        share, *wanted, buffer,
    )  # fmt: skip
