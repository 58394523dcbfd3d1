"""MiniLM as a text tower, with the part of open_clip's interface that `PromptEncoder` uses."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_CONTEXT_LENGTH = 77


class MiniLM(nn.Module):
    """Mean-pooled, normalised, and centred on the features of ImageNet's class names."""

    ignores_padding = True  # so prompts of one length run together, with none
    centre: Tensor
    imagenet_features: Tensor  # [1000, d]

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(_REPOSITORY)
        self.transformer = transformers.AutoModel.from_pretrained(_REPOSITORY)
        self.transformer.pooler = None
        self.requires_grad_(False).eval()
        self.register_buffer("centre", torch.zeros(()))
        tokens = self.tokenize([f"a photo of a {name}." for name in imagenet_names()])
        lengths = (tokens != self._tokenizer.pad_token_id).sum(1)
        features = torch.empty(len(tokens), self.transformer.config.hidden_size)
        for length in lengths.unique().tolist():
            features[lengths == length] = self.encode_text(tokens[lengths == length, :length])
        self.centre = features.mean(0)
        self.register_buffer("imagenet_features", features - self.centre)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        options = {"padding": "max_length", "max_length": _CONTEXT_LENGTH, "truncation": True}
        return torch.tensor(self._tokenizer(list(texts), **options)["input_ids"])

    def encode_text(self, tokens: Tensor) -> Tensor:
        """For `tokens` of [texts, length], with no padding."""
        pooled = self.transformer(input_ids=tokens).last_hidden_state.mean(1)
        return nn.functional.normalize(pooled, dim=-1) - self.centre


def imagenet_names() -> list[str]:
    """In the order of a ResNet's outputs. The file's first line gives their source."""
    return Path(__file__).with_name("imagenet.txt").read_text("utf-8").splitlines()[1:]


@functools.cache
def shared() -> MiniLM:
    """It is frozen, and encoding ImageNet's names takes seconds, so a process builds it once."""
    return MiniLM()
