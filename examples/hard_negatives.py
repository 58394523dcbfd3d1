"""`linear_topk` finds each row's hardest negatives, so that a step scores 13 labels of 5,000."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
positives = torch.randint(5000, (2000, 3))  # the labels of each row
features = torch.randn(5000, 64)[positives].sum(dim=1)
encoder, head = nn.Linear(64, 64), nn.Linear(64, 5000)
optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)
signs = torch.tensor([1.0] * 3 + [-1.0] * 10)

for step, rows in enumerate(torch.randint(2000, (151, 128))):
    hidden, known = encoder(features[rows]), positives[rows]
    # before: head(hidden).scatter(1, known, -torch.inf).topk(10)
    _, negatives = fastmlr.linear_topk(hidden, head.weight, 10, bias=head.bias, exclude=known)
    labels = torch.cat([known, negatives], dim=1)
    logits = (head.weight[labels] * hidden[:, None]).sum(dim=2) + head.bias[labels]
    loss = nn.functional.softplus(-signs * logits).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

book = fastmlr.Codebook(head.weight)  # the weight has stopped changing, so pack it once
_, best = fastmlr.linear_topk(encoder(features), book, 1, bias=head.bias)
print(f"precision at 1: {(best == positives).any(dim=1).float().mean():.2f}")
