"""DCSPE's network, label geometry and loss in a loop of your own."""

import torch
from torch.nn import functional

from fastmlr.dcspe import DCSPELoss, DCSPENetwork, LabelGeometry

torch.manual_seed(0)
features = torch.randn(2000, 20)
labels = (features @ torch.randn(20, 50) > 5).float()

network = DCSPENetwork(n_features=20, n_labels=50, n_components=16, hidden_size=128)
geometry, embedding_loss = LabelGeometry(), DCSPELoss()
optimiser = torch.optim.AdamW(network.parameters(), lr=0.005)

for step, rows in enumerate(torch.randint(2000, (101, 200))):
    x, y = features[rows], labels[rows]
    p, logits = network(x)
    loss = embedding_loss(p, network.embed_labels(y), *geometry(y))
    loss += functional.binary_cross_entropy_with_logits(logits, y, reduction="sum") / len(y)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
