"""`dcca_penalty` aligns the two halves of a digit, and `nearest` then matches one to the other."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import fastmlr

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data - digits.data.mean(axis=0), dtype=torch.float32) / 16
top, bottom = images.split(32, dim=1)
encoders = nn.ModuleList(
    nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(2)
)
optimiser = torch.optim.Adam(encoders.parameters(), lr=0.01)

for step, rows in enumerate(torch.randint(len(images), (201, 200))):
    scale = len(rows) ** -0.5  # makes PᵀP a covariance
    loss = fastmlr.dcca_penalty(scale * encoders[0](top[rows]), scale * encoders[1](bottom[rows]))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

# Before: torch.cdist(queries, codebook).topk(5, largest=False)
distances, matches = fastmlr.nearest(encoders[0](top), encoders[1](bottom), k=5)
same_digit = digits.target[matches] == digits.target[:, None]
print(f"{same_digit.mean():.0%} of the five nearest bottom halves show the same digit")
