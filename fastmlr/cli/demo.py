import numpy as np
import torch

import fastmlr
from fastmlr.cli import check, options, saved
from fastmlr.terminal import say
from fastmlr.testing import BenchReport, _hardware
from fastmlr.testing._measure import measure
from fastmlr.testing._ops import OPS

_TRAINING_IMAGES = 1300  # of 1,797; the test rows are made of the others


def demo(device: options.Device = None) -> None:
    """Check the kernels, time them, and train DCSPE on overlaid digits. Needs no download."""
    from sklearn.datasets import load_digits

    place = options.parse_device(device)
    say("1. The kernels against float64")
    check.check(device=str(place), dtype="float32")

    say("\n2. Their speed")
    timed = [op for op in OPS.values() if op.in_step]
    rows = [measure(op, op.usual, place, torch.float32, seconds=0.3) for op in timed]
    say(BenchReport(rows, _hardware.describe(place)))

    say("\n3. DCSPE finds which digits were written over one another")
    images, digits = load_digits(return_X_y=True)
    random = np.random.default_rng(0)
    order = random.permutation(len(images))
    x, y = _overlay(images, digits, order[:_TRAINING_IMAGES], 8000, random)
    test_x, test_y = _overlay(images, digits, order[_TRAINING_IMAGES:], 2000, random)
    model = fastmlr.DCSPE(device=place, verbose=True, random_state=0).fit(x, y)
    saved.print_metrics(model.evaluate(test_x, test_y))
    say("Next: fastmlr train dcspe --help, or fastmlr train scpnet --help.")


def _overlay(
    images: np.ndarray,
    digits: np.ndarray,
    pool: np.ndarray,
    count: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows that are each the sum of one to three images from `pool`, and their digits."""
    picked = random.choice(pool, (count, 3))
    used = np.arange(3) < random.integers(1, 4, (count, 1))
    labels = (np.eye(10, dtype=int)[digits[picked]] * used[..., None]).max(axis=1)
    return (images[picked] * used[..., None]).sum(axis=1), labels
