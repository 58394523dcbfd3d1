"""open_clip's models."""

import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastmlr.encoders.images import hub
from fastmlr.encoders.images.tower import VIT_RECIPE, Backbone, ImageTower, WindowRecipe
from fastmlr.encoders.images.views import Preprocessing, ResizeFilter

_HUB = "hf-hub:"
_RESNET_RECIPE = WindowRecipe(share=0.5, head_start=3.5)
_NO_TEXT = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


class OpenClipTower(ImageTower):
    family = "open_clip"
    names = (
        "an open_clip MODEL:WEIGHTS such as RN50:openai, a local checkpoint such as "
        "RN50-quickgelu:path/to/weights.safetensors, or a folder with open_clip_config.json and "
        "weights"
    )

    def __init__(
        self,
        architecture: dict[str, Any],
        preprocessing: Preprocessing,
        trunk: nn.Module | None = None,
    ) -> None:
        import open_clip

        super().__init__(architecture, preprocessing)
        self.trunk = trunk or open_clip.CLIP(**architecture, text_cfg=_NO_TEXT).visual
        if trunk is None and hasattr(self.trunk, "set_input_size"):
            self.trunk.set_input_size(preprocessing.size)  # timm builds a tower at its own size
        self._is_resnet = isinstance(self.trunk, open_clip.modified_resnet.ModifiedResNet)
        is_vit = isinstance(self.trunk, open_clip.transformer.VisionTransformer)
        self._is_vit = is_vit and self.trunk.attn_pool is None
        if is_vit:
            self.trunk.output_tokens = self._is_vit
        if self._is_resnet or self._is_vit:
            self.recipe = _RESNET_RECIPE if self._is_resnet else VIT_RECIPE

    @staticmethod
    def recognises(name: str) -> bool:
        return True  # open_clip's names have no one form

    @classmethod
    def pretrained(cls, name: str, image_size: int | None) -> Backbone:
        import open_clip

        name, revision = _at_revision(name) if name.startswith(_HUB) else (name, None)
        model, weights = _model_and_weights(name)
        config = open_clip.get_model_config(model)
        if config is None:
            raise ValueError(f"open_clip has no model {model!r}")
        published = open_clip.get_pretrained_cfg(model, weights) if weights else {}
        quick_gelu = bool(config.get("quick_gelu") or published.get("quick_gelu"))
        if weights and not published and f"{model}-quickgelu" in open_clip.list_models():
            warnings.warn(
                f"{model} runs with GELU; if {weights} holds OpenAI's weights, name "
                f"{model}-quickgelu",
                stacklevel=2,
            )
        uses_transformers = any(key.startswith("hf_") for key in config.get("text_cfg", ()))
        with hub.quiet_transformers() if uses_transformers else nullcontext():
            clip = open_clip.create_model(
                model,
                pretrained=weights,
                force_quick_gelu=quick_gelu,
                force_image_size=image_size,
                force_preprocess_cfg=_published_pixels(model)
                if weights and not published
                else None,
                require_pretrained=True,
            )
            tokenizer = open_clip.get_tokenizer(model)
        pixels = open_clip.get_model_preprocess_cfg(clip)
        size = int(torch.tensor(pixels["size"]).max())
        architecture = {
            "embed_dim": config["embed_dim"],
            "vision_cfg": config["vision_cfg"]
            | {"image_size": size, "timm_model_pretrained": False},
            "quick_gelu": quick_gelu,
        }
        preprocessing = Preprocessing(
            size, list(pixels["mean"]), list(pixels["std"]), _filter(pixels)
        )
        tower = cls(architecture, preprocessing, clip.visual)
        tower.revision = revision
        return Backbone(tower, clip, tokenizer, clip.logit_scale.exp().item())

    def whole(self, images: Tensor) -> Tensor:
        return self.trunk(images)[0] if self._is_vit else self.trunk(images)

    def windows(self, images: Tensor) -> Tensor:
        """Each position through the value path of the last attention, which then mixes nothing."""
        trunk = self.trunk
        if self._is_resnet:
            grid = self._grid(images)
            return torch.cat([trunk.attnpool(grid)[:, None], self._values(grid)], dim=1)
        if not self._is_vit:
            return super().windows(images)
        block, normed = trunk.transformer.resblocks[-1], []
        with block.ln_1.register_forward_hook(lambda _, __, x: normed.append(x[:, 1:])):
            whole = self.whole(images)
        values = block.attn(normed[0].flatten(0, 1)[:, None]).view_as(normed[0])
        return torch.cat([whole[:, None], trunk.ln_post(values) @ trunk.proj], dim=1)

    def tokens(self, images: Tensor) -> Tensor:
        trunk = self.trunk
        if self._is_resnet:
            return self._values(self._grid(images))
        if not self._is_vit:
            raise ValueError("regions=tokens needs one of CLIP's own ResNets or ViTs")
        patches = trunk(images)[1]
        return (trunk.ln_post(patches) if trunk.final_ln_after_pool else patches) @ trunk.proj

    def _grid(self, images: Tensor) -> Tensor:
        trunk = self.trunk
        return trunk.layer4(trunk.layer3(trunk.layer2(trunk.layer1(trunk.stem(images)))))

    def _values(self, grid: Tensor) -> Tensor:
        return self.trunk.attnpool.c_proj(self.trunk.attnpool.v_proj(grid.flatten(2).mT))


def _published_pixels(model: str) -> dict[str, Any]:
    """A file of weights does not hold its mean and deviation, so take the model's usual ones."""
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(model)
    published = [open_clip.get_pretrained_cfg(model, tag) for tag in tags]
    counts = Counter((tuple(x["mean"]), tuple(x["std"])) for x in published if x.get("mean"))
    usual = [(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)]
    mean, std = max(counts or usual, key=counts.__getitem__)
    if len(counts) != 1:
        warnings.warn(
            f"open_clip has no single mean and deviation for {model}'s pixels, so {mean} and {std} "
            "are used; for others, name a folder whose open_clip_config.json has them",
            stacklevel=3,
        )
    filters = Counter(map(_filter, published or [{}]))
    return {"mean": mean, "std": std, "interpolation": filters.most_common(1)[0][0]}


def _filter(pixels: dict[str, Any]) -> ResizeFilter:
    """As open_clip chooses it outside training."""
    return "bilinear" if pixels.get("interpolation") == "bilinear" else "bicubic"


def _at_revision(name: str) -> tuple[str, str]:
    """A name for open_clip, which takes no revision, and the commit that it stands for."""
    from huggingface_hub import snapshot_download
    from open_clip.pretrained import download_pretrained_from_hf

    repository, commit = hub.resolve(name.removeprefix(_HUB), "open_clip_config.json")
    if "@" not in name:
        return name, commit
    download_pretrained_from_hf(repository, revision=commit)
    tokenizer_files = ["*.json", "*.txt", "*.model"]
    return snapshot_download(repository, revision=commit, allow_patterns=tokenizer_files), commit


def _model_and_weights(name: str) -> tuple[str, str | None]:
    if name.startswith((_HUB, "local-dir:")):
        return name, None
    if Path(name).is_dir():
        return f"local-dir:{name}", None
    if Path(name).is_file():
        raise ValueError("a file of weights does not say which model it is for")
    model, _, weights = name.partition(":")
    model = model.replace("/", "-")  # OpenAI writes ViT-B/32
    return model, str(Path(weights).expanduser()) if weights else "openai"
