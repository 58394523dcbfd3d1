import copy

import open_clip
import pytest
import torch

from fastmlr.scpnet import PromptEncoder, _prompts

VISION = {"image_size": 16, "layers": 1, "width": 8, "head_width": 8, "patch_size": 8}
TEXT = {"width": 16, "heads": 2, "layers": 2}
WORDS = ["cat", "traffic light", "wow!", "great white shark", "crème brûlée", "hot dog"]


def names(count):
    return [f"{WORDS[i % 6]} {i}" if i >= 6 else WORDS[i] for i in range(count)]


def clip(kind=open_clip.CLIP, **text):
    return kind(12, VISION, TEXT | text, quick_gelu=True).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return open_clip.get_tokenizer("RN50")


def sentences(tokenizer, classes):
    return tokenizer([f"a photo of a {name}." for name in classes])


def literal(model, tokens, context):
    """The usual CoOp forward pass, on all 77 tokens."""

    def splice(_, __, x):
        learned = context.expand(len(x), -1, -1)
        return torch.cat([x[:, :1], learned, x[:, 1 + learned.shape[1] :]], dim=1)

    with getattr(model, "text", model).token_embedding.register_forward_hook(splice):
        return model.encode_text(tokens)


def tokens_run(encoder):
    counts = []
    hook = lambda _, inputs: counts.append(inputs[0].shape[:2].numel())  # noqa: E731
    with encoder._tower.transformer.resblocks[0].register_forward_pre_hook(hook):
        encoder()
    return sum(counts)


@pytest.mark.parametrize("count", [1, 4, 77, 128])
def test_starts_equal_to_encode_text(tokenizer, count):
    model = clip()
    encoder = PromptEncoder(model, tokenizer, names(count))
    torch.testing.assert_close(encoder(), model.encode_text(sentences(tokenizer, names(count))))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("kind", "text", "packed"),
    [
        (open_clip.CLIP, {}, True),
        (open_clip.CustomTextCLIP, {"proj_bias": True, "qk_norm": True}, True),
        (open_clip.CLIP, {"proj_type": "none", "ls_init_value": 0.5}, True),
        (open_clip.CLIP, {"no_causal_mask": True}, False),
        (open_clip.CustomTextCLIP, {"pool_type": "last"}, False),
    ],
)
def test_random_context_and_its_gradient(
    tokenizer, monkeypatch, kind, text, packed, per_class, recompute
):
    monkeypatch.setattr(_prompts, "_PACKED_TOKENS", 12)
    monkeypatch.setattr(_prompts, "_PLAIN_TOKENS", 4 * 77)
    monkeypatch.setattr(_prompts, "_KEPT_TOKENS", 0 if recompute else 10**6)
    model = clip(kind, **text).double()
    encoder = PromptEncoder(model, tokenizer, names(9), context=4, per_class=per_class)
    assert encoder.context.shape == ((9, 4, 16) if per_class else (4, 16))
    assert (tokens_run(encoder) < 9 * 20) == packed
    ours, truth = encoder(), literal(model, sentences(tokenizer, names(9)), encoder.context)
    torch.testing.assert_close(ours, truth)
    weights = torch.randn_like(truth)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, encoder.context, weights) for x in (ours, truth))
    )


def test_runs_the_prefix_once_and_no_padding(tokenizer):
    assert tokens_run(PromptEncoder(clip(), tokenizer, ["cat", "hot dog"])) == 5 + 3 + 4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 3e-2)])
def test_half_precision_tower_keeps_a_float32_context(tokenizer, dtype, tolerance):
    half = clip().to(dtype)
    encoder = PromptEncoder(half, tokenizer, WORDS)
    truth = copy.deepcopy(half).float().encode_text(sentences(tokenizer, WORDS))
    features = encoder()
    features.float().sum().backward()
    assert (features.dtype, encoder.context.grad.dtype) == (dtype, torch.float32)
    assert (features - truth).norm() / truth.norm() < tolerance


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_open_clips_mixed_precision_tower(tokenizer, dtype):
    model = open_clip.CLIP(12, VISION, TEXT, cast_dtype=dtype).eval()
    open_clip.convert_weights_to_lp(model, dtype)  # the embeddings and norms stay float32
    features = PromptEncoder(model, tokenizer, WORDS)()
    truth = model.encode_text(sentences(tokenizer, WORDS))
    assert features.dtype == dtype
    assert (features - truth).norm() / truth.norm() < 2 * torch.finfo(dtype).eps


def test_owns_only_the_context_and_leaves_the_model_alone(tokenizer):
    model = clip()
    encoder = PromptEncoder(model, tokenizer, WORDS).train()
    encoder().sum().backward()
    assert list(encoder.state_dict()) == [name for name, _ in encoder.named_parameters()]
    assert list(encoder.state_dict()) == ["context"]
    assert encoder.double()().dtype == torch.float64
    for x in model.parameters():
        assert (x.requires_grad, x.grad, x.dtype) == (True, None, torch.float32)


def test_longest_name_fits_and_one_token_more_is_named(tokenizer):
    model, longest = clip(), " ".join(["cat"] * 70)
    features = PromptEncoder(model, tokenizer, [longest])()
    torch.testing.assert_close(features, model.encode_text(sentences(tokenizer, [longest])))
    with pytest.raises(ValueError, match=r"cat dog' is too long"):
        PromptEncoder(model, tokenizer, ["bird", f"{longest} dog"])


@pytest.mark.parametrize(
    ("classes", "context", "message"),
    [
        (["cat", "dog", "cat"], 4, "'cat' and 'cat'"),
        (["R&B", "R &amp; B"], 4, "cannot tell the class 'R&B' from"),
        (["cat", " "], 4, "blank name"),
        ([], 4, "at least one name"),
        ("cat", 4, "list of names"),
        (["cat"], "", "at least one token"),
        (["cat"], 10**9, "context must be between 1 and 77"),
    ],
)
def test_refuses(tokenizer, classes, context, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PromptEncoder(clip(), tokenizer, classes, context=context)


@pytest.mark.parametrize("opening", [[], [30]])
@pytest.mark.parametrize("context", ["a photo of a", 3])
def test_a_tokenizer_that_splits_words_and_pads_with_its_end(opening, context):
    def pieces(texts):  # as SigLIP's: "a" is two tokens, and the end is also the padding
        words = [text.replace(".", " .").split() for text in texts]
        rows = [[x for w in row for x in [2] * (w == "a") + [3 + len(w)]] for row in words]
        return torch.tensor([(opening + row + [1] * 16)[:16] for row in rows])

    model = clip(vocab_size=32, context_length=16, no_causal_mask=True, pool_type="last")
    encoder = PromptEncoder(model, pieces, WORDS[:3], context=context)
    assert len(encoder.context) == (3 if context == 3 else 6)
    if context == 3:
        encoder.context.data[:] = model.token_embedding.weight[3 + len("the")]
    texts = [f"{'the the the' if context == 3 else context} {name}." for name in WORDS[:3]]
    torch.testing.assert_close(encoder(), model.encode_text(pieces(texts)))


def test_a_tower_that_it_does_not_equal_is_refused(tokenizer):
    model = clip()
    model.attn_mask.zero_()  # it seems causal, and is not
    with pytest.raises(ValueError, match="differ from those of its own encode_text"):
        PromptEncoder(model, tokenizer, WORDS)

    class Bypass(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token_embedding = torch.nn.Embedding(50_000, 4)

        def encode_text(self, tokens):
            return self.token_embedding.weight[tokens].mean(1)

    with pytest.raises(ValueError, match="do not follow its token embeddings"):
        PromptEncoder(Bypass(), tokenizer, WORDS)
