"""`LinearLoss` in an ordinary model: three lines change, and the logits are never stored."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
LABELS = 5000
meanings = torch.randn(LABELS, 64)
body = nn.Sequential(nn.Linear(64, 128), nn.GELU())
head = fastmlr.nn.LinearLoss(128, LABELS, loss="asl")  # before: nn.Linear(128, LABELS)
optimiser = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.01)

for step in range(61):
    positives = torch.randint(LABELS, (256, 3))
    features = meanings[positives].sum(dim=1)
    targets = fastmlr.LabelIndices(positives)  # before: a dense [256, LABELS] matrix
    loss = head(body(features), targets)  # before: criterion(head(body(features)), targets)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.5f}")

print("The first row's best labels:", head(body(features[:1])).topk(3).indices.tolist())
