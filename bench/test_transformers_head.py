"""MiniLM under Trainer, on finna's 24,547 labels. A miss is recorded, and then fails.

The head's time is measured inside whole steps of the real Trainer, with the encoder replaced by
its stored outputs. So it holds the head's share of collating, clipping and the update, and all of
Trainer's own work too.
"""

import copy
import itertools
import json
import lzma
import statistics
import time

import pytest
import torch
import transformers
from measuring import DATA

import fastmlr
from fastmlr.integrations import LabelCollator, use_linear_loss

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"no public data in {DATA}")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LABELS, BATCH, NEGATIVES, TARGET = 24_547, 16, 1024, 10
ROUNDS, STEPS, WARM_UP = 3, {"head": 24, "whole": 6}, 2
VARIANTS = {  # the arguments of use_linear_loss, and whether RowAdam replaces Trainer's fused AdamW
    "stock": (None, False),
    "all labels": ({}, False),
    "sampled": ({"negatives": NEGATIVES}, False),
    "sampled, RowAdam": ({"negatives": NEGATIVES}, True),
}


class StoredEncoder(torch.nn.Module):
    """Gives real pooled rows, and asks for their gradient, at no cost."""

    def __init__(self, pooled):
        super().__init__()
        self.pooled = pooled

    def forward(self, input_ids, **_):
        pooled = self.pooled[: len(input_ids)].detach().requires_grad_()
        return transformers.modeling_outputs.BaseModelOutputWithPooling(pooled, pooled)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def with_dense_labels(collate):
    def make_dense(rows):
        batch = collate(rows)
        return batch | {"labels": batch["labels"].to_dense(LABELS).float()}

    return make_dense


def step_seconds(stock, variant, part, rows, collate, pooled, folder):
    options, by_rows = VARIANTS[variant]
    model = copy.deepcopy(stock, {id(stock.bert): StoredEncoder(pooled)} if part == "head" else {})
    if options is not None:
        use_linear_loss(model, loss="bce", **options)
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=STEPS[part], per_device_train_batch_size=BATCH, use_cpu=True,
        save_strategy="no", report_to="none", disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    transformers.Trainer(
        model,
        arguments,
        data_collator=with_dense_labels(collate) if options is None else collate,
        train_dataset=rows,
        callbacks=[clock := Clock()],
        optimizer_cls_and_kwargs=(fastmlr.optim.RowAdam, {"lr": 5e-5}) if by_rows else None,
    ).train()
    return [b - a for a, b in itertools.pairwise(clock.ends[WARM_UP:])]


def test_the_head_under_trainer(record, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    with lzma.open(DATA / "text/finna/train.jsonl.xz", "rt", encoding="utf-8") as lines:
        documents = list(map(json.loads, itertools.islice(lines, 0, 20_000, 40)))
    texts = [x["text"] for x in documents]
    ids = tokenizer(texts, truncation=True, max_length=32, padding=True, return_tensors="pt")
    rows = [
        {"input_ids": row, "attention_mask": row != 0, "labels": x["labels"]}
        for row, x in zip(ids["input_ids"], documents, strict=True)
    ]
    collate = LabelCollator(torch.utils.data.default_collate)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=LABELS, problem_type="multi_label_classification"
    )
    pooled = stock.bert(collate(rows[:BATCH])["input_ids"]).pooler_output.detach()

    samples = {(variant, part): [] for part in STEPS for variant in VARIANTS}
    for turn in range(ROUNDS):
        for (variant, part), seconds in samples.items():
            if part == "head" or turn == 0:
                seconds += step_seconds(stock, variant, part, rows, collate, pooled, tmp_path)
    times = {key: statistics.median(seconds) for key, seconds in samples.items()}
    record(
        "transformers-head",
        [{"variant": x} | {part: times[x, part] for part in STEPS} for x in VARIANTS],
    )
    speed_up = times["stock", "head"] / times["sampled, RowAdam", "head"]
    assert speed_up >= TARGET, f"{speed_up:.1f}×"
