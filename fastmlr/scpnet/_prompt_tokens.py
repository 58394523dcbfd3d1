"""Tokenising `[start] context class name . [end]` with a tokenizer that pads to one length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fastmlr._core import checks
from fastmlr.data.class_names import check_class_names

Tokenizer = Callable[[list[str]], Tensor]
_FILLERS = ("a", "the", "and")  # random tokens take the places of one; SigLIP's "a" is two tokens


@dataclass(frozen=True)
class PromptTokens:
    ids: Tensor  # [classes, the tokenizer's length]
    lengths: Tensor  # [classes], without padding
    context: slice  # the positions of the learned tokens

    def of_classes(self, rows: Tensor) -> "PromptTokens":
        return PromptTokens(self.ids[rows], self.lengths[rows], self.context)


def tokenize_prompts(
    tokenizer: Tokenizer, class_names: Sequence[str], context: str | int
) -> PromptTokens:
    names = check_class_names(class_names)
    empty = tokenizer([""])[0]
    limit, padding = len(empty), empty[-1]

    def lengths(ids: Tensor) -> Tensor:
        return (ids != padding).flip(-1).cumsum(-1).bool().sum(-1)

    def tokens_in(text: str) -> int:
        return int(lengths(tokenizer([text])[0]) - lengths(empty))

    if not isinstance(context, str):
        word = min(_FILLERS, key=lambda word: tokens_in(f"{word} {word}"))
        context = " ".join([word] * checks.integer("context", context, 1, limit))
    if (count := tokens_in(context)) < 1:
        raise ValueError(f"context must have at least one token, got {context!r}")
    # Some tokenizers open a text with a start token, and some with none.
    alone = tokenizer([context])[0]
    start = int((alone != empty).nonzero()[0])
    learned = slice(start, start + count)

    ids = tokenizer([f"{context} {name}." for name in names])
    # Tokenizers cut long texts silently. A full row was cut if its parts add up to more.
    for row in (lengths(ids) >= limit - 1).nonzero().flatten().tolist():
        if lengths(empty) + count + tokens_in(f"{names[row]}.") > lengths(ids[row]):
            raise ValueError(
                f"the class name {names[row]!r} is too long: with {count} tokens of context, its "
                f"prompt exceeds the text tower's {limit}"
            )
    if merged := (ids[:, learned] != alone[learned]).any(1).nonzero().flatten().tolist():
        raise ValueError(
            f"the tokenizer does not keep the context {context!r} apart from the class name "
            f"{names[merged[0]]!r}, at the start of the prompt"
        )
    owners: dict[tuple[int, ...], str] = {}
    for name, tokens in zip(names, ids.tolist(), strict=True):
        if (first := owners.setdefault(tuple(tokens), name)) != name:
            raise ValueError(f"the text tower cannot tell the class {first!r} from {name!r}")
    return PromptTokens(ids, lengths(ids), learned)
