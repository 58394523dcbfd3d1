"""An ML-GCN head: a graph of the labels that occur together turns embeddings into classifiers."""

import torch
from torch import nn

import fastmlr

torch.manual_seed(0)
topics = torch.randn(200, 8) @ torch.randn(8, 48) / 8**0.5  # related labels occur together
features = torch.randn(2000, 48)  # from your backbone
targets = (features @ topics.T > 11).float()  # or a SciPy matrix, for the graph
label_embeddings = topics + torch.randn(200, 48)  # such as word vectors of the labels' names

# The layers share one frozen copy of the graph, so a step builds nothing.
graph = fastmlr.cooccurrence_prior(targets, k=10, s=0.2)
gcn = nn.Sequential(
    fastmlr.nn.GraphConv(graph, 48, 96, negative_slope=0.2),
    fastmlr.nn.GraphConv(graph, 96, 48),
)
bias = nn.Parameter(targets.mean(dim=0).logit(eps=1e-3))
optimiser = torch.optim.Adam([*gcn.parameters(), bias], lr=0.01)

for step, rows in enumerate(torch.randint(2000, (101, 128))):
    classifiers = gcn(label_embeddings)  # one row for each label
    logits = features[rows] @ classifiers.T + bias
    loss = nn.functional.binary_cross_entropy_with_logits(logits, targets[rows])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
