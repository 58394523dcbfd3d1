"""`topk_prior` and `propagate` make a classifier from label embeddings, as in ML-GCN."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
label_embeddings = torch.randn(300, 32)
features = torch.randn(2000, 32)
targets = (features @ label_embeddings.T > 8).float()

# In place of a dense adjacency matrix. The embeddings may also be parameters: build the graph
# inside the loop, without freezing it, and gradients reach them.
graph = fastmlr.topk_prior(label_embeddings, k=8).frozen()
first, second = nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)
bias = nn.Parameter(torch.zeros(300))
optimiser = torch.optim.Adam([first.weight, second.weight, bias], lr=0.02)

for step, rows in enumerate(torch.randint(2000, (101, 128))):
    # Before: leaky_relu(adjacency @ first(label_embeddings), 0.2), and so on.
    hidden = fastmlr.propagate(graph, first(label_embeddings), negative_slope=0.2)
    classifiers = fastmlr.propagate(graph, second(hidden), residual=label_embeddings)
    logits = features[rows] @ classifiers.T + bias
    loss = nn.functional.binary_cross_entropy_with_logits(logits, targets[rows])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
