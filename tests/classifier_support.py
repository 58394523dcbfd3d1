"""Small transformers classifiers, and their training by `Trainer` and by hand."""

import torch
import transformers

import fastmlr
from fastmlr.integrations import LabelCollator

LABELS, STEPS, RATE, CLIP = 40, 3, 0.5, 0.05
SIZES = {
    "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "num_labels": LABELS, "initializer_range": 0.2,
}  # fmt: skip
OWN_SIZES = {
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "modernbert": {"classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2},
    "llama": {"num_key_value_heads": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},
    "vit": {"image_size": 8, "patch_size": 4},
}


def classifier(kind="bert", task="SequenceClassification", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN_SIZES.get(kind, {}) | settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def rows(count=8):
    """With 0 to 3 labels."""
    draw = torch.Generator().manual_seed(1)
    return [
        {
            "input_ids": torch.randint(3, 50, (5,), generator=draw),
            "labels": torch.randperm(LABELS, generator=draw)[: row % 4].tolist(),
        }
        for row in range(count)
    ]


collate = LabelCollator(torch.utils.data.default_collate)


def trainer(model, folder, data=None, options=None, **arguments):
    """By default, clipped SGD at a constant rate."""
    arguments = {
        "max_steps": STEPS, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant", "per_device_train_batch_size": 8, "save_strategy": "no",
        "use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False,
    } | arguments  # fmt: skip
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=rows() if data is None else data,
        **{"data_collator": collate} | (options or {}),
    )


def asl(logits, labels, known=None):
    """The reference's, in plain PyTorch."""
    return fastmlr.reference.linear_loss(logits, torch.eye(LABELS), labels, known=known, loss="asl")


def trained_by_hand(known=None):
    """A stock model after `trainer`'s steps on all the rows."""
    model, batch = classifier(), collate(rows())
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        asl(model(batch["input_ids"]).logits, batch["labels"], known).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimiser.step()
    return model


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-4, atol=1e-6)
