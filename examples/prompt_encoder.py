"""`PromptEncoder` in a CoOp training loop of your own.

A tiny CLIP with random weights keeps this offline. For real work, make it with
`open_clip.create_model("RN50-quickgelu", pretrained="openai")`.
"""

import open_clip
import torch
from torch.nn.functional import normalize

import fastmlr
from fastmlr.scpnet import PromptEncoder

torch.manual_seed(0)
vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}
clip = open_clip.CLIP(32, vision, {"width": 64, "heads": 2, "layers": 2}).eval()
tokenizer = open_clip.get_tokenizer("RN50")
names = ["red", "green", "blue"]

# Before training, it gives what the text tower gives for the whole sentences.
encoder = PromptEncoder(clip, tokenizer, names, context="a photo of a", per_class=True)
sentences = tokenizer([f"a photo of a {name}." for name in names])
torch.testing.assert_close(encoder(), clip.encode_text(sentences))

targets = torch.randint(2, (64, 3)).float()  # each label lights up one colour channel
images = 2 * targets[:, :, None, None] - 1 + 0.3 * torch.randn(64, 3, 32, 32)
with torch.no_grad():
    image_features = clip.encode_image(images, normalize=True)

criterion = fastmlr.nn.AsymmetricLoss()
optimiser = torch.optim.Adam(encoder.parameters(), lr=0.01)  # only encoder.context
for step in range(101):
    logits = 10 * image_features @ normalize(encoder()).T
    loss = criterion(logits, targets)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 25 == 0:
        score = fastmlr.metrics.mean_average_precision(targets, logits.detach())
        print(f"step {step}: loss {loss.item():.4f}, training mAP {score:.3f}")
