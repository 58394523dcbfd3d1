"""SCPNet's stored objects, on towers so small that they fit in the repository.

The functions work in the current folder, after `write_backbone_and_photos`.
"""

import json
import string
import zlib
from pathlib import Path

import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from released.objects import Case, module_case
from safetensors.torch import save_file

import fastmlr

CLASSES = ["red", "green", "blue"]
VISION = {"image_size": 32, "layers": 1, "width": 8, "head_width": 4, "patch_size": 8}
RUNS = {
    "scpnet": {"bias": 5},  # high enough for the teacher to be confident
    "linear": {"method": "linear", "train_image_tower": True},
    "dualcoop": {"method": "dualcoop", "context": 2},
    # From 0.2.0 on.
    "probe": {"cached_views": None, "loss": "ll-cp", "large_loss_share": 0.2},
    "teacher": {
        "bias": 5,
        "gcn_depth": 2,
        "gcn_lr": 0.01,
        "lambda_cst": 0.125,
        "lambda_dstl": 0.125,
        "cached_views": 2,
        "prior": [[1, 0.5, 0.1], [0.5, 1, 0.3], [0.1, 0.3, 1]],
    },
    "prompts": {"prompt_lr": 0.01, "loss": "role", "scale": None, "s": 0.2},
    "preset": {"preset": "voc", "train_image_tower": False},
    "siglip": {"backbone": "hf:siglip", "competition": None},
}


def wave(seed, *shape):
    """Values in [−1, 1] that look random, and that no library's generator can change."""
    return (torch.arange(np.prod(shape)).double() + seed).square().sin().view(shape).float()


def tiny_clip(**text):
    config = {
        "embed_dim": 8,
        "vision_cfg": VISION,
        "text_cfg": {"width": 8, "heads": 2, "layers": 1, **text},
    }
    clip = open_clip.CLIP(**config)
    return with_fixed_weights(clip), config


def with_fixed_weights(model):
    for name, weights in model.named_parameters():
        weights.data = 0.3 * wave(zlib.crc32(name.encode()) % 1000, *weights.shape)
        if weights.ndim == 1 and name.endswith("weight"):  # a normalisation's gain
            weights.data += 1
    return model


def write_siglip(folder):
    """In transformers' format, with a token a letter. Its processor resizes bilinearly."""
    folder.mkdir()
    letters = [*string.ascii_lowercase, "."]
    tokens = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    transformers.CLIPTokenizer.from_pretrained(folder).save_pretrained(folder)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    tower["num_hidden_layers"] = 1
    text = {"vocab_size": 56, "bos_token_id": 54, "eos_token_id": 55, "max_position_embeddings": 32}
    config = transformers.SiglipConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 32, "patch_size": 8}
    )
    with_fixed_weights(transformers.SiglipModel(config)).save_pretrained(folder)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))


def write_backbone_and_photos():
    """A backbone's table of 49,408 tokens is too large to keep, so it is made anew each time."""
    clip, config = tiny_clip()
    Path("vit").mkdir()
    save_file(clip.state_dict(), "vit/open_clip_model.safetensors")
    Path("vit/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    write_siglip(Path("siglip"))
    for path, present in zip(photos().paths, photos().Y, strict=True):
        pixels = 40 + 40 * wave(int(path.stem), 36, 40, 3).numpy() + 170 * present
        Image.fromarray(pixels.astype(np.uint8)).save(path)


def photos():
    present = np.array([[row >> channel & 1 for channel in range(3)] for row in range(1, 7)])
    return fastmlr.data.ImageSet([f"{row}.png" for row in range(6)], CLASSES, present, present)


def tagger(run):
    settings = {"backbone": "vit", "epochs": 2, "batch_size": 3, "cached_views": 0, "device": "cpu"}
    return fastmlr.SCPNet(CLASSES, **settings | RUNS[run])


def observe_tagger(model, _=None):
    return {
        "logits": model.decision_function(photos()),
        "neighbours": model.neighbours("red"),
        "class_names": model.class_names,
        "settings": model.settings,
        "history_": model.history_,
        "metrics_": model.metrics_,
    }


def letters(texts):
    """A tokenizer with 32 tokens: padding, 29 for characters, the start and the end."""
    rows = [[30, *(1 + ord(x) % 29 for x in text), 31] for text in texts]
    return torch.tensor([row + [0] * (16 - len(row)) for row in rows])


def prompt_case(per_class, **text):
    def build(_):
        clip = tiny_clip(vocab_size=32, context_length=16, **text)[0]
        encoder = fastmlr.scpnet.PromptEncoder(
            clip, letters, CLASSES, context="a", per_class=per_class
        )
        encoder.context.data += 0.1 * torch.randn_like(encoder.context)  # as if trained
        return encoder

    return module_case(build)


def tagger_case(run):
    return Case(lambda _: tagger(run).fit(photos(), photos()), observe_tagger)


def zero_shot_tagger(_):
    model = tagger("probe")
    model.tag("0.png")  # it builds the zero-shot model, which a pickle then holds
    return model


TAGGERS = {
    **{f"SCPNet-{run}": tagger_case(run) for run in RUNS},
    "SCPNet-zero-shot": Case(zero_shot_tagger, observe_tagger),
    "SCPNet-unfitted": Case(
        lambda _: fastmlr.SCPNet(CLASSES, preset="voc", device="cpu", loss="hill"),
        lambda model, _: model.settings,
    ),
    "PromptEncoder-packed": prompt_case(per_class=False),
    "PromptEncoder-plain": prompt_case(per_class=True, no_causal_mask=True),
}
