"""`sasc` spreads a teacher's probabilities over related labels, as targets for a student."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
label_embeddings, features = torch.randn(80, 16), torch.randn(2000, 16)
graph = fastmlr.topk_prior(label_embeddings, k=10, tau=0.2)
student = nn.Linear(16, 80)
optimiser = torch.optim.Adam(student.parameters(), lr=0.05)

for step, rows in enumerate(torch.randint(2000, (101, 128))):
    teacher = (features[rows] @ label_embeddings.T - 4).sigmoid()
    targets = fastmlr.sasc(graph, teacher).clamp(0, 1)  # before: teacher @ adjacency.T
    loss = nn.functional.binary_cross_entropy_with_logits(student(features[rows]), targets)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
