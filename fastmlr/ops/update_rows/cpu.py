from torch import Tensor

from fastmlr.ops._runtime.cpu import module
from fastmlr.ops.update_rows.update import Merged, Update, as_matrix


def merge(rows: Tensor | None, gradient: Tensor, height: int) -> Merged:
    """Rows that rise already are not copied."""
    result = module.merge_rows(rows, gradient, height)
    if isinstance(result, tuple):
        rows, gradient, result = result
    return Merged(rows, gradient, result**0.5)


def apply(update: Update, merged: Merged, sound: Tensor | None) -> None:
    if sound is not None and not sound:  # from a GPU, which holds other weights of this step
        return
    weight, _, _, means, squares, last_steps, step, rule, seed = update
    adam = rule.kind == "adam"
    module.update_rows(
        as_matrix(weight), merged.rows, merged.gradient,
        None if means is None else as_matrix(means), as_matrix(squares) if adam else squares,
        last_steps, step, adam, *map(float, rule[1:]), seed,
    )  # fmt: skip
