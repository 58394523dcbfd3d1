"""An output layer cut by labels over processes, for one that outgrows a machine.

    torchrun --nproc-per-node 2 examples/sharded_labels.py

The loss is a sum over labels, so each process scores its own labels on the whole batch. Only the
hidden rows' gradient, [batch, d], is exchanged. Plain `python` runs it as one process.
"""

import torch
import torch.distributed as dist
from torch import nn

import fastmlr

LABELS, WIDTH, BATCH = 3001, 64, 128
rank, processes = 0, 1
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")  # on GPUs: "nccl", with each tensor on this process's device
    rank, processes = dist.get_rank(), dist.get_world_size()
first, end = LABELS * rank // processes, LABELS * (rank + 1) // processes

torch.manual_seed(0)  # every process makes the same body, and draws the same batches
meanings = torch.randn(LABELS, 32)
body = nn.Sequential(nn.Linear(32, WIDTH), nn.GELU())
weight = nn.Parameter(torch.zeros(end - first, WIDTH))
bias = nn.Parameter(torch.full((end - first,), -5.0))
optimiser = torch.optim.Adam([*body.parameters(), weight, bias], lr=0.02)

for step in range(41):
    positives = torch.randint(LABELS, (BATCH, 3))
    hidden = body(meanings[positives].sum(dim=1))
    own = torch.where((positives >= first) & (positives < end), positives - first, -1)

    shared = hidden.detach().requires_grad_()
    targets = fastmlr.LabelIndices(own)
    loss = fastmlr.linear_loss(shared, weight, targets, bias=bias, reduction="sum") / BATCH
    optimiser.zero_grad()
    loss.backward()
    total = loss.detach()
    if processes > 1:
        dist.all_reduce(shared.grad)
        dist.all_reduce(total)
    hidden.backward(shared.grad)
    optimiser.step()
    if step % 10 == 0 and rank == 0:
        print(f"step {step}: loss {total.item():.5f}")

if dist.is_initialized():
    dist.destroy_process_group()
