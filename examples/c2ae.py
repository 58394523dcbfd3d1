"""C2AE (Yeh et al. 2017) on `dcca_penalty`: features and labels meet in a code, which is decoded.

The layers and the loss follow the authors' code. Adam on small batches replaces its SGD, which
would take only 50 steps on a few hundred rows.
"""

from itertools import pairwise

import torch
from sklearn.datasets import make_multilabel_classification
from sklearn.preprocessing import scale
from torch import nn

import fastmlr


def layers(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.LeakyReLU(0.1))][:-1])


def ranking_loss(scores, labels):
    """The mean of exp(−5(s_a − s_b)) over each row's positives a and negatives b, in O(labels)."""
    positives = (labels * (-5 * scores).exp()).sum(1) / labels.sum(1).clamp(min=1)
    negatives = ((1 - labels) * (5 * scores).exp()).sum(1) / (1 - labels).sum(1).clamp(min=1)
    return (positives * negatives).sum()


def fit(x, y, seed=0, epochs=50):
    """Takes float32 tensors, and returns a function from features to 0/1 labels."""
    torch.manual_seed(seed)
    labels, width = y.shape[1], round(0.8 * y.shape[1])
    from_x, from_y = layers(x.shape[1], 512, 512, width), layers(labels, 512, width)
    decoder = nn.Sequential(layers(width, 512, labels), nn.Sigmoid())
    parameters = nn.ModuleList([from_x, from_y, decoder]).parameters()
    optimiser = torch.optim.Adam(parameters, lr=1e-3, weight_decay=1e-3, fused=True)
    for epoch in range(epochs):
        total = 0
        for rows in torch.randperm(len(x)).tensor_split(max(1, len(x) // 100)):
            codes = from_y(y[rows])
            loss = fastmlr.dcca_penalty(from_x(x[rows]), codes, alpha=0.5)
            loss = loss + ranking_loss(decoder(codes), y[rows]) / 2
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        if epoch in (0, epochs - 1):
            print(f"epoch {epoch}: loss {total / len(x):.4f}")
    return lambda new: decoder(from_x(new)) > 0.5


if __name__ == "__main__":
    x, y = make_multilabel_classification(600, 40, n_classes=8, length=200, random_state=0)
    x, y = torch.tensor(scale(x)).float(), torch.tensor(y).float()
    predict = fit(x[:500], y[:500], epochs=20)
    print(f"Micro-F1 {fastmlr.metrics.micro_f1(y[500:], predict(x[500:])):.3f}")
