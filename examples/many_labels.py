"""`LinearLoss` in an ordinary model: four lines change, and a step's cost ignores the labels."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
LABELS, TOPICS = 100_000, 500
topic_labels, topic_features = torch.randint(LABELS, (TOPICS, 3)), torch.randn(TOPICS, 64)

body = nn.Sequential(nn.Linear(64, 64), nn.GELU())
# before: nn.Linear(64, LABELS). A mean over so many entries has gradients as small as Adam's eps.
head = fastmlr.nn.LinearLoss(64, LABELS, reduction="sum", negatives=1024)
nn.init.constant_(head.bias, -10)  # nearly every label is a negative
parameters = [*body.parameters(), *head.parameters()]
optimiser = fastmlr.optim.RowAdam(parameters, lr=0.01)  # before: torch.optim.Adam

for step in range(101):
    topics = torch.randint(TOPICS, (256,))
    features = topic_features[topics] + 0.3 * torch.randn(256, 64)
    targets = fastmlr.LabelIndices(topic_labels[topics])  # before: a dense [256, LABELS] matrix
    loss = head(body(features), targets)  # before: criterion(head(body(features)), targets)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.0f}")

with torch.no_grad():
    _, best = fastmlr.linear_topk(body(topic_features[:1]), head.weight, 3, bias=head.bias)
print("The first topic's labels:", sorted(topic_labels[0].tolist()))
print("Its three best:", sorted(best[0].tolist()))
