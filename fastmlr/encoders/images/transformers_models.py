"""CLIP and SigLIP models in transformers' format, named `hf:NAME[@REVISION]` or `hf:FOLDER`."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fastmlr.encoders.images import hub
from fastmlr.encoders.images.tower import VIT_RECIPE, Backbone, ImageTower, WindowRecipe
from fastmlr.encoders.images.views import Preprocessing

PREFIX = "hf:"
_CAUSAL = ("clip", "metaclip_2")  # their text towers pool at the end token
_SIGLIP = ("siglip", "siglip2")  # theirs see the padding too, and pool at the last place
_IMAGE_PARTS = ("vision_model", "visual_projection")
_SIGLIP_RECIPE = WindowRecipe(share=0.7, head_start=4.5, spans=(1, 2))
_CELLS = 7  # a side of SigLIP's grid of windows, whatever the image's size


class TransformersTower(ImageTower):
    """The trunk is the whole model, less all that belongs to its text."""

    family = "transformers"
    names = "hf:NAME, hf:NAME@REVISION or hf:FOLDER for a CLIP or SigLIP model of transformers"

    def __init__(
        self,
        architecture: dict[str, Any],
        preprocessing: Preprocessing,
        model: nn.Module | None = None,
    ) -> None:
        import transformers

        super().__init__(architecture, preprocessing)
        if model is None:
            no_text = {"num_hidden_layers": 0, "vocab_size": 1}
            with hub.quiet_transformers():
                config = transformers.AutoConfig.for_model(
                    **copy.deepcopy(architecture), text_config=no_text
                )
                model = transformers.AutoModel.from_config(config, trust_remote_code=False)
        self.trunk = _part_of(model, images=True)
        self._is_siglip = self.trunk.config.model_type in _SIGLIP
        self.recipe = _SIGLIP_RECIPE if self._is_siglip else VIT_RECIPE

    @staticmethod
    def recognises(name: str) -> bool:
        return name.startswith(PREFIX)

    @classmethod
    def pretrained(cls, name: str, image_size: int | None) -> Backbone:
        import transformers

        source, revision = os.path.expanduser(name.removeprefix(PREFIX)), None
        if not os.path.isdir(source):
            source, revision = hub.resolve(source, "config.json")
        options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
        with hub.quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(source, **options)
            _check_kind(config)
            pixels = transformers.AutoImageProcessor.from_pretrained(source, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
            model, report = transformers.AutoModel.from_pretrained(
                source, output_loading_info=True, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {missing[0]}")
        model, vision = model.float().eval(), config.vision_config
        if config.model_type == "siglip2":
            own_size = vision.patch_size * round(vision.num_patches**0.5)
        else:
            own_size = vision.image_size
        resize_filter: Any = Image.Resampling(pixels.resample).name.lower()
        preprocessing = Preprocessing(
            image_size or own_size, list(pixels.image_mean), list(pixels.image_std), resize_filter
        )
        described = {
            key: x for key, x in vision.to_dict().items() if isinstance(x, int | float | str)
        }
        architecture = {
            "model_type": config.model_type,
            "vision_config": {key: x for key, x in described.items() if _shapes_the_tower(key)},
        } | ({"projection_dim": config.projection_dim} if config.model_type in _CAUSAL else {})
        tower = cls(architecture, preprocessing, model)
        tower.revision, tokenize = revision, PaddingTokenizer(tokenizer, config)
        return Backbone(tower, TransformersText(model), tokenize, model.logit_scale.exp().item())

    def whole(self, images: Tensor) -> Tensor:
        pooled = self._run(images).pooler_output
        return pooled if self._is_siglip else self.trunk.visual_projection(pooled)

    def windows(self, images: Tensor) -> Tensor:
        return self._pooled_again(images) if self._is_siglip else self._value_paths(images)

    def _pooled_again(self, images: Tensor) -> Tensor:
        """SigLIP's pooling head, with its attention kept to each window."""
        output, pool = self._run(images), self.trunk.vision_model.head
        tokens, side = output.last_hidden_state, math.isqrt(output.last_hidden_state.shape[1])
        cell = torch.arange(side) * min(side, _CELLS) // side  # of each row or column of tokens
        outside = ~self.recipe.masks(min(side, _CELLS))[:, cell][:, :, cell].flatten(1)
        queries = pool.probe.expand(tokens.shape[0], len(outside), -1)
        mask = outside.to(tokens.device)
        x = pool.attention(queries, tokens, tokens, attn_mask=mask, need_weights=False)[0]
        return torch.cat([output.pooler_output[:, None], x + pool.mlp(pool.layernorm(x))], dim=1)

    def _value_paths(self, images: Tensor) -> Tensor:
        """Each of CLIP's patches through the last attention, which then mixes nothing."""
        vision, normed = self.trunk.vision_model, []
        block = vision.encoder.layers[-1]
        with block.layer_norm1.register_forward_hook(lambda _, __, x: normed.append(x[:, 1:])):
            pooled = self._run(images).pooler_output
        values = vision.post_layernorm(block.self_attn.out_proj(block.self_attn.v_proj(normed[0])))
        return self.trunk.visual_projection(torch.cat([pooled[:, None], values], dim=1))

    def tokens(self, images: Tensor) -> Tensor:
        vision, output = self.trunk.vision_model, self._run(images)
        tokens = output.last_hidden_state
        if not self._is_siglip:  # the first token stands for the whole image
            return self.trunk.visual_projection(vision.post_layernorm(tokens))
        # A patch's feature is what the attention pool would give if it attended to that alone.
        pool, width = vision.head, tokens.shape[-1]
        weight, bias = pool.attention.in_proj_weight, pool.attention.in_proj_bias
        x = pool.attention.out_proj(nn.functional.linear(tokens, weight[-width:], bias[-width:]))
        return torch.cat([output.pooler_output[:, None], x + pool.mlp(pool.layernorm(x))], dim=1)

    def _run(self, images: Tensor) -> Any:
        vision, config = self.trunk.vision_model, self.trunk.config.vision_config
        if self.trunk.config.model_type != "siglip2":
            return vision(images, interpolate_pos_encoding=images.shape[-1] != config.image_size)
        # NaFlex takes patches, [batch, rows · columns, pixels · 3], a mask (whose name depends on
        # transformers' version), and the shape of their grid.
        step = config.patch_size
        grid = images.unfold(2, step, step).unfold(3, step, step).permute(0, 2, 3, 4, 5, 1)
        shapes = torch.tensor([grid.shape[1:3]] * len(images))
        return vision(grid.flatten(3).flatten(1, 2), None, shapes)


class TransformersText(nn.Module):
    """A model's text side, with the part of open_clip's interface that `PromptEncoder` uses."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_kind(model.config)
        self.model: Any = _part_of(model, images=False)
        self.ignores_padding = model.config.model_type in _CAUSAL

    @property
    def token_embedding(self) -> Any:
        return self.model.text_model.embeddings.token_embedding

    def encode_text(self, tokens: Tensor) -> Tensor:
        features = self.model.get_text_features(input_ids=tokens)
        return getattr(features, "pooler_output", features)  # transformers 4 gives the tensor


@dataclass(frozen=True)
class PaddingTokenizer:
    """From texts to [texts, length], as the model with this `config` saw them in training."""

    tokenizer: Any
    config: Any

    def __call__(self, texts: Sequence[str]) -> Tensor:
        siglip = self.config.model_type in _SIGLIP
        ids = self.tokenizer(
            [text.lower() if siglip else text for text in texts],
            padding="max_length",
            padding_side="right",
            max_length=self.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )["input_ids"]
        if siglip:
            return ids
        # CLIP pads with its end token, which would hide where a text ends.
        ends = ids == self.tokenizer.eos_token_id
        return ids.masked_fill(ends & (ends.cumsum(1) > 1), 0)


def _shapes_the_tower(key: str) -> bool:
    return not key.startswith("_") and not key.endswith(("dtype", "version"))


def _check_kind(config: Any) -> None:
    if config.model_type not in (*_CAUSAL, *_SIGLIP):
        raise ValueError(
            f"the model's type must be one of {', '.join((*_CAUSAL, *_SIGLIP))}, "
            f"got {config.model_type!r}"
        )


def _part_of(model: nn.Module, images: bool) -> nn.Module:
    """A copy with only the image side or only the text side, on the same memory."""
    part = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    for name, _ in [*part.named_children(), *part.named_parameters(recurse=False)]:
        if (name in _IMAGE_PARTS) != images:
            delattr(part, name)
    return part
