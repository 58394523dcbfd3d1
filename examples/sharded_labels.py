"""An output layer cut by labels over processes, for one that outgrows a machine.

    torchrun --nproc-per-node 2 examples/sharded_labels.py

Each process has its own rows of a batch, a copy of the body, and its own run of the labels. Plain
`python` runs it as one process, with the same result.
"""

import torch
import torch.distributed as dist
from torch import nn

import fastmlr
from fastmlr.distributed import ShardedLinearLoss, clip_grad_norm_, data_parallel

LABELS, WIDTH, BATCH = 3001, 64, 127


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, WIDTH), nn.GELU())
        self.head = ShardedLinearLoss(WIDTH, LABELS, reduction="sum")
        nn.init.zeros_(self.head.shard.weight)
        nn.init.constant_(self.head.shard.bias, -5)

    def forward(self, x, labels):
        return self.head(self.body(x), labels) / BATCH


def train(rank=0, processes=1):
    torch.manual_seed(0)
    meanings, batches = torch.randn(LABELS, 32), torch.randint(LABELS, (41, BATCH, 3))
    tagger = Tagger()
    model, optimiser = data_parallel(tagger), torch.optim.Adam(tagger.parameters(), lr=0.02)
    for step, batch in enumerate(batches):
        positives = batch[rank::processes]
        x = meanings[positives].sum(dim=1)
        loss = model(x, fastmlr.LabelIndices(positives))
        optimiser.zero_grad()
        loss.backward()
        clip_grad_norm_(tagger, 1.0)
        optimiser.step()
        if step % 10 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")

    _, best = tagger.head.topk(tagger.body(x), 3)
    whole = fastmlr.distributed.whole_state_dict(tagger)
    if rank == 0:
        print(
            f"a row's best labels: {best[0].tolist()}; weights {list(whole['head.weight'].shape)}"
        )
    return loss.item()


if __name__ == "__main__" and dist.is_torchelastic_launched():
    dist.init_process_group("gloo")  # on GPUs: "nccl", with each tensor on this process's device
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
elif __name__ == "__main__":
    train()
