"""`PromptEncoder` and a whole SCPNet step, on CLIP RN50's architecture with random weights."""

import copy
from dataclasses import asdict
from functools import partial

import open_clip
import plain_scpnet
import pytest
import torch
from measuring import CPU, DATA, extra_megabytes

from fastmlr.data import ImageSet
from fastmlr.encoders.images import Backbone
from fastmlr.encoders.images.open_clip_models import OpenClipTower
from fastmlr.encoders.images.views import Preprocessing
from fastmlr.scpnet import PromptEncoder
from fastmlr.scpnet._defaults import resolve
from fastmlr.scpnet._methods import METHODS
from fastmlr.scpnet._training import Trainer, start_accelerator
from fastmlr.testing._timing import time_interleaved

OURS, CUT, FULL = "fastmlr", "cut to the longest prompt", "77 tokens"
STEPS = {
    "coco preset, batch 8": ("coco", {"batch_size": 8}),
    "coco preset, frozen tower, batch 64": ("coco", {"batch_size": 64, "train_image_tower": False}),
}


@pytest.fixture
def clip():
    torch.manual_seed(0)
    return open_clip.create_model("RN50-quickgelu").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return open_clip.get_tokenizer("RN50")


def class_names(file):
    return (DATA / file).read_text().replace("_", " ").strip().splitlines()


def prompts(form, clip, tokenizer, names):
    if form == OURS:
        return PromptEncoder(clip, tokenizer, names)
    return plain_scpnet.Prompts(clip, tokenizer, names, cut=form == CUT)


def differentiate(outputs, inputs):
    weights = torch.linspace(-1, 1, outputs.numel(), dtype=outputs.dtype).view_as(outputs)
    return outputs.detach(), *torch.autograd.grad(outputs, inputs, weights)


def both_passes(encoder):
    return differentiate(encoder(), [encoder.context])


def assert_agree(results, truths):
    for result, truth in zip(results, truths, strict=True):
        assert (result - truth).norm() < 1e-4 * truth.norm()


def timed(variants):
    return time_interleaved({name: [step] for name, step in variants.items()}, CPU, seconds=8)


def comparison(ours, rival):
    """One rival at a time: the gigabytes that 77 tokens free slow down whatever runs next."""
    return {name: asdict(x) for name, x in timed({"ours": ours, "plain": rival}).items()}


@pytest.mark.parametrize("form", [CUT, FULL])
def test_prompt_speed(clip, tokenizer, record, form):
    names = class_names("clip-priors/nuswide-classes.txt")
    passes = [partial(both_passes, prompts(x, clip, tokenizer, names)) for x in (OURS, form)]
    truth = both_passes(prompts(CUT, copy.deepcopy(clip).double(), tokenizer, names))
    for run in passes:
        assert_agree(run(), truth)
    record("prompt-speed", [{"form": form} | comparison(*passes)])


@pytest.mark.parametrize(("form", "classes"), [(OURS, 5000), (OURS, 100), (CUT, 100), (FULL, 100)])
def test_prompt_memory(clip, tokenizer, record, form, classes):
    sizes = ("small", "large", "old", "new", "distant", "dark")
    names = [f"{size} {name}" for size in sizes for name in open_clip.IMAGENET_CLASSNAMES]
    names = [*dict.fromkeys(names)][:classes]
    encoder = prompts(form, clip, tokenizer, names)
    results = []
    megabytes = extra_megabytes(lambda: results.extend(both_passes(encoder)))
    (features, gradient), some = results, slice(None, None, len(names) // 10)  # across the chunks
    truth = clip.encode_text(tokenizer([f"a photo of a {name}." for name in names[some]]))
    assert_agree([features[some]], [truth])
    assert gradient.isfinite().all()
    assert gradient.any(dim=1).all()
    record("prompt-memory", [{"form": form, "classes": len(names), "megabytes": megabytes}])


def make_trainer(clip, tokenizer, names, preset, given):
    method = METHODS["scpnet"]
    settings = resolve(len(names), preset, given)
    positive = torch.eye(len(names), dtype=torch.bool)[torch.randint(len(names), [1000])].numpy()
    photos = ImageSet(map(str, range(len(positive))), names, positive, positive)
    pixels = Preprocessing(224, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    backbone = Backbone(OpenClipTower({}, pixels, clip.visual), clip, tokenizer, scale=100)
    network = method.network(backbone, names, settings, None)
    objective, placement = method.objective(photos, network), start_accelerator(settings, CPU)
    trainer = Trainer(network, objective, photos, None, *placement, progress=False)
    network.train()
    return trainer


def parts_of_a_step(trainer, rows, views):
    """Each part's forward and backward pass, by itself."""
    network = trainer.network
    names = network.name_features.clone().requires_grad_()
    logits = tuple(x.detach().requires_grad_() for x in network(views))
    gcn_inputs = [names, *network.association.parameters()]

    def image_tower():
        differentiate(network.tower.encode(views.flatten(0, 1)), [*network.tower.parameters()])

    return ({"image tower": image_tower} if network.settings.tower.train_image_tower else {}) | {
        "prompts": partial(both_passes, network.labels),
        "GCN": lambda: differentiate(network.association(names), gcn_inputs),
        "losses": lambda: differentiate(trainer.objective(logits, rows, 1)[0], logits[:2]),
        "Adam and the average": trainer.update,
    }


@pytest.mark.parametrize("title", STEPS)
def test_step(clip, tokenizer, record, title):
    names = class_names("coco-mini/classes.txt")
    trainer = make_trainer(clip, tokenizer, names, *STEPS[title])
    rows = torch.arange(trainer.settings.optimiser.batch_size)
    # With a frozen tower, both forms get cached features.
    view = (3, 224, 224) if trainer.settings.tower.train_image_tower else (clip.visual.output_dim,)
    views, second_epoch = torch.randn(len(rows), 3, *view), trainer.batches.steps_per_epoch
    encoder = prompts(CUT, clip, tokenizer, names)
    plain = plain_scpnet.Step(trainer.network, encoder, trainer.objective.positive)
    ours, rival = partial(trainer.step, [(rows, views)], second_epoch), partial(plain, rows, views)
    assert_agree([ours()], [rival()])
    record("scpnet-step", [{"run": title} | comparison(ours, rival)])
    parts = timed(parts_of_a_step(trainer, rows, views))
    seconds = {part: timing.median for part, timing in parts.items()}
    record("scpnet-step-parts", [{"run": title, "seconds": seconds}])
