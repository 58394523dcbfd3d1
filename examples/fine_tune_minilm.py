"""Fine-tunes MiniLM under transformers' Trainer, with thousands of labels.

    python examples/fine_tune_minilm.py [FILE] [--steps 300] [--out runs/minilm]

FILE holds texts and their labels, in any form that `fastmlr.data.load_text` reads. Without one, the
texts are the docstrings of Python's own library, and a function's labels are the names it calls.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path

import torch
import transformers

import fastmlr
from fastmlr.integrations import LabelCollator, use_linear_loss

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def documented_functions(most):
    library, found = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(library.glob("*.py")) + sorted(library.glob("*/*.py")):
        if path.parent.name in ("test", "site-packages") or len(found) >= most:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                calls = [x.func for x in ast.walk(node) if isinstance(x, ast.Call)]
                if names := {getattr(x, "attr", getattr(x, "id", "")) for x in calls} - {""}:
                    found.append((text, sorted(names)))
    return found


def precisions(evaluation):
    """Trainer gathers the batches' `LabelIndices` into one, which the metrics take."""
    truth, logits = evaluation.label_ids, evaluation.predictions
    return {f"p@{k}": fastmlr.metrics.precision_at_k(truth, logits, k) for k in (1, 5)}


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", nargs="?")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--out", default="runs/minilm")
options = parser.parse_args()

if options.file:
    texts, label_lists = fastmlr.data.load_text(options.file)
    pairs = [pair for pair in zip(texts, label_lists, strict=True) if pair[1] is not None]
else:
    pairs = documented_functions(most=32 * options.steps)
random.Random(0).shuffle(pairs)
names = sorted({name for _, labels in pairs for name in labels})
numbers = {name: number for number, name in enumerate(names)}
held_out = min(len(pairs) // 10, 1000)
pairs = pairs[: held_out + 16 * options.steps]
tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
rows = [
    {**tokenizer(text, truncation=True, max_length=32), "labels": [numbers[x] for x in labels]}
    for text, labels in pairs
]
print(f"{len(rows):,} texts, {len(names):,} labels")

transformers.set_seed(0)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    ENCODER, id2label=dict(enumerate(map(str, names)))
)
use_linear_loss(model, loss="bce", negatives=512, reduction="sum")
torch.nn.init.constant_(model.classifier.bias, -7)  # nearly every label is absent from a row

# A new head needs a far higher rate than a trained encoder.
groups = [
    {"params": model.base_model.parameters(), "lr": 5e-5},
    {"params": model.classifier.parameters(), "lr": 1e-2},
]
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=64,
        save_strategy="no",
        report_to="none",
    ),
    data_collator=LabelCollator(transformers.DataCollatorWithPadding(tokenizer)),
    train_dataset=rows[held_out:],
    eval_dataset=rows[:held_out],
    processing_class=tokenizer,
    compute_metrics=precisions,
    optimizers=(fastmlr.optim.RowAdam(groups), None),
)
before = trainer.evaluate()
trainer.train()
for when, figures in ("before", before), ("after", trainer.evaluate()):
    loss, first, five = (figures[f"eval_{name}"] for name in ("loss", "p@1", "p@5"))
    print(f"{when}: loss {loss:.1f}, P@1 {first:.3f}, P@5 {five:.3f}")
trainer.save_model()  # which transformers.pipeline("text-classification", options.out) loads
