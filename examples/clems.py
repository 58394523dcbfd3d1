"""CLEMS (Huang and Lin 2017) on `smacof` and `nearest`: distances stand for the cost of an error.

Each of the U distinct label sets gets a point as a truth and another as a prediction, so memory
grows as (2U)². A forest learns the truths' points, and the nearest prediction is the answer.
"""

import torch
from sklearn.datasets import make_multilabel_classification
from sklearn.ensemble import RandomForestRegressor

import fastmlr


def between_roles(block):
    """[U, U], truths by predictions, as [2U, 2U] with zeros inside each role."""
    zeros = torch.zeros_like(block)
    return torch.cat([torch.cat([zeros, block], dim=1), torch.cat([block.T, zeros], dim=1)])


def fit(x, y, seed=0, starts=8):
    """Takes float32 tensors, and returns a function from features to 0/1 labels."""
    sets, which, counts = y.unique(dim=0, return_inverse=True, return_counts=True)
    sizes = sets.sum(dim=1)
    f1 = (2 * sets @ sets.T / (sizes[:, None] + sizes)).nan_to_num(1)  # two empty sets agree
    distances = between_roles((1 - f1).sqrt())
    weights = between_roles((counts / len(y))[:, None].expand_as(f1))

    def embed(**options):
        return fastmlr.smacof(distances, weights=weights, n_components=y.shape[1], **options)

    runs = [embed(seed=starts * seed + start) for start in range(starts)]
    points, stress, iterations = min(runs, key=lambda run: run[1])
    print(f"iteration 1: loss {embed(max_iter=1)[1]:.4f}")
    print(f"iteration {iterations}: loss {stress:.4f}")

    truths, predictions = points.chunk(2)
    forest = RandomForestRegressor(max_features="sqrt", random_state=seed).fit(x, truths[which])
    book = fastmlr.Codebook(predictions)

    def predict(new):
        _, nearest = fastmlr.nearest(torch.tensor(forest.predict(new)).float(), book, k=1)
        return sets[nearest[:, 0]]

    return predict


if __name__ == "__main__":
    x, y = make_multilabel_classification(600, 40, n_classes=8, length=200, random_state=0)
    x, y = torch.tensor(x).float(), torch.tensor(y).float()
    predict = fit(x[:500], y[:500], starts=2)
    print(f"Micro-F1 {fastmlr.metrics.micro_f1(y[500:], predict(x[500:])):.3f}")
