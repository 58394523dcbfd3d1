"""`smacof_stress` trains a network to keep distances, and `smacof` places the points directly."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import fastmlr

torch.manual_seed(0)
images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 2))
optimiser = torch.optim.Adam(encoder.parameters(), lr=0.01)

for step, rows in enumerate(torch.randint(len(images), (101, 200))):
    batch = images[rows]
    # Before: (torch.cdist(z, z) - dissimilarity).square().sum()
    loss = fastmlr.smacof_stress(encoder(batch), torch.cdist(batch, batch)) / len(batch) ** 2
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

points, stress, iterations = fastmlr.smacof(torch.cdist(images, images), init=encoder(images))
print(f"{iterations} iterations of SMACOF refine that to {2 * stress / len(images) ** 2:.4f}")
