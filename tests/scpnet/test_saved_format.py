"""Saves of format version 1, spelled out. Later releases must keep giving these logits."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import fastmlr

SETTINGS = json.loads("""{
    "backbone": "gone", "method": "scpnet", "image_size": null, "context": "a photo of a",
    "per_class_context": false, "prior": "matrix", "center_prior": false, "k": 2, "s": 0.25,
    "tau": 0.2, "gcn_depth": 3, "gcn_softmax": false, "gcn_zero_init": true, "scale": 10,
    "bias": -3, "threshold": 0.4, "loss": "splc", "kappa": 2, "lambda_cst": 0.125,
    "lambda_dstl": 0.125, "smallest_crop": 0.5, "seed": 0, "epochs": 10, "schedule_epochs": null,
    "batch_size": 64, "prompt_lr": 0.001, "gcn_lr": 0.001, "projection_lr": 0.001,
    "logit_lr": 0.01, "image_lr": 3e-5, "weight_decay": 0.0001, "average_decay": 0.82,
    "train_image_tower": false, "freeze_batch_norm": true, "cached_views": null,
    "cache_dir": null, "accumulation": 1, "mixed_precision": "no", "workers": null
}""")
VISION = {"image_size": 32, "layers": 1, "width": 4, "head_width": 4, "patch_size": 16}
BLOCK = "transformer.resblocks.0"
VIT_SHAPES = {
    "class_embedding": [4],
    "positional_embedding": [5, 4],
    "proj": [4, 3],
    "conv1.weight": [4, 3, 16, 16],
    f"{BLOCK}.attn.in_proj_weight": [12, 4],
    f"{BLOCK}.attn.in_proj_bias": [12],
} | {
    f"{layer}.{kind}": shape if kind == "weight" else shape[:1]
    for kind in ("weight", "bias")
    for layer, shape in {
        **{norm: [4] for norm in ("ln_pre", "ln_post", f"{BLOCK}.ln_1", f"{BLOCK}.ln_2")},
        f"{BLOCK}.attn.out_proj": [4, 4],
        f"{BLOCK}.mlp.c_fc": [16, 4],
        f"{BLOCK}.mlp.c_proj": [4, 16],
    }.items()
}


def wave(*shape):
    return torch.arange(1, np.prod(shape) + 1).double().square().sin().view(shape).float()


def open_clip_tower():
    architecture = {"embed_dim": 3, "vision_cfg": VISION, "quick_gelu": True}
    return architecture, {f"tower.trunk.{name}": wave(*x) for name, x in VIT_SHAPES.items()}


def imagenet_tower():
    weights = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    tensors = {f"tower.trunk.{name}": x for name, x in weights.items()}
    architecture = {"name": "resnet18", "temperature": 2, "embed_dim": 3}
    return architecture, tensors | {"tower.head.weight": wave(3, 1000)}


@pytest.mark.parametrize(
    ("family", "tower", "logits"),
    [
        ("open_clip", open_clip_tower, [6.825, -4.8205]),
        ("imagenet", imagenet_tower, [1.1252, -7.8923]),
    ],
)
def test_version_1_loads(tmp_path, family, tower, logits):
    architecture, tensors = tower()
    tensors |= {
        "label_features": wave(2, 3),
        "scale": torch.tensor(10.0),
        "bias": torch.tensor([-3.0, 1.0]),
        "prior.indices": torch.tensor([[0, 1], [1, 0]]),
        "prior.values": torch.tensor([[0.75, 0.25], [1, 0]]),
    }
    save_file(tensors, tmp_path / "model-0123abcd.safetensors")
    description = {
        "kind": "scpnet",
        "format_version": 1,
        "tensors": "model-0123abcd.safetensors",
        "class_names": ["cat", "dog"],
        "image_tower": {
            "family": family,
            "architecture": architecture,
            "preprocessing": {"size": 32, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
            "regions": False,
        },
        "settings": SETTINGS,
        "history": [],
        "metrics": {},
    }
    (tmp_path / "model.json").write_text(json.dumps(description))
    model = fastmlr.SCPNet.load(tmp_path, device="cpu")
    image = Image.fromarray((127 * wave(32, 32, 3) + 128).byte().numpy())
    assert model.decision_function(image)[0] == pytest.approx(logits, abs=1e-3)
    assert model.neighbours("cat") == {"dog": 0.25}
    assert model.settings.items() >= SETTINGS.items()
