"""Tokenising `[start] context class name . [end]` with a tokenizer that pads to one length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fastmlr._core import checks
from fastmlr.data._images import check_class_names

Tokenizer = Callable[[list[str]], Tensor]


@dataclass(frozen=True)
class PromptTokens:
    ids: Tensor  # [classes, the tokenizer's length]
    lengths: Tensor  # [classes], without padding
    context: slice  # the positions of the learned tokens


def tokenize_prompts(
    tokenizer: Tokenizer, class_names: Sequence[str], context: str | int
) -> PromptTokens:
    names = check_class_names(class_names)
    empty, letter, other_letter = tokenizer(["", "a", "b"])
    limit, padding = len(empty), empty[-1]
    if not isinstance(context, str):
        context = " ".join("a" * checks.integer("context", context, 1, limit))

    def lengths(ids: Tensor) -> Tensor:
        return (ids != padding).flip(-1).cumsum(-1).bool().sum(-1)

    start = int((letter != other_letter).nonzero()[0])
    count = int(lengths(tokenizer([context])[0]) - lengths(empty))
    if count < 1:
        raise ValueError(f"context must have at least one token, got {context!r}")

    sentences = [f"{context} {name}" for name in names]
    ids = tokenizer([f"{sentence}." for sentence in sentences])
    # Tokenizers cut long texts silently. A full row was cut if it is the same without its stop.
    for row in (ids[:, -1] != padding).nonzero().flatten().tolist():
        if ids[row].equal(tokenizer([sentences[row]])[0]):
            raise ValueError(
                f"the class name {names[row]!r} is too long: with {count} tokens of context, its "
                f"prompt exceeds the text tower's {limit}"
            )
    owners: dict[tuple[int, ...], str] = {}
    for name, tokens in zip(names, ids.tolist(), strict=True):
        if (first := owners.setdefault(tuple(tokens), name)) != name:
            raise ValueError(f"the text tower cannot tell the class {first!r} from {name!r}")
    return PromptTokens(ids, lengths(ids), slice(start, start + count))
