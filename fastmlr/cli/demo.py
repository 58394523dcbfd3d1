from typing import TYPE_CHECKING

from fastmlr.cli import check, options, output
from fastmlr.terminal import say

if TYPE_CHECKING:
    import numpy as np

_TIMED = ("linear_loss", "linear_topk", "topk_prior", "propagate", "smacof_stress", "dcca_penalty")
_TRAINING_IMAGES = 1300  # of 1,797; the test rows are made of the others


def demo(device: options.Device = None) -> None:
    """Check the kernels, time them, and train DCSPE on overlaid digits. Needs no download."""
    import numpy as np
    from sklearn.datasets import load_digits

    import fastmlr

    place = options.parse_device(device)
    say("1. The kernels against float64")
    check.check(device=str(place), dtype="float32", quick=True)

    say("\n2. Their speed")
    say(fastmlr.testing.bench(_TIMED, shape="everyday", device=place, seconds=0.3))
    say("A whole training step of a wide output layer. `fastmlr bench step` has more labels.")
    say(fastmlr.testing.bench_step(shape={"n": 20_000}, device=place, seconds=0.3))

    say("\n3. DCSPE finds which digits were written over one another")
    images, digits = load_digits(return_X_y=True)
    random = np.random.default_rng(0)
    order = random.permutation(len(images))
    x, y = _overlay(images, digits, order[:_TRAINING_IMAGES], 8000, random)
    test_x, test_y = _overlay(images, digits, order[_TRAINING_IMAGES:], 2000, random)
    model = fastmlr.DCSPE(device=place, verbose=True, random_state=0).fit(x, y)
    output.print_metrics(model.evaluate(test_x, test_y))
    say("Next: fastmlr train dcspe --help, or fastmlr train scpnet --help.")


def _overlay(
    images: "np.ndarray",
    digits: "np.ndarray",
    pool: "np.ndarray",
    count: int,
    random: "np.random.Generator",
) -> tuple["np.ndarray", "np.ndarray"]:
    """Rows that are each the sum of one to three images from `pool`, and their digits."""
    import numpy as np

    picked = random.choice(pool, (count, 3))
    used = np.arange(3) < random.integers(1, 4, (count, 1))
    labels = (np.eye(10, dtype=int)[digits[picked]] * used[..., None]).max(axis=1)
    return (images[picked] * used[..., None]).sum(axis=1), labels
