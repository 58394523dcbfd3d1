"""`use_linear_loss` against the stock model with the loss written out."""

import copy
import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from classifier_support import (  # noqa: E402
    LABELS,
    asl,
    assert_same_weights,
    classifier,
    collate,
    rows,
    trained_by_hand,
    trainer,
)

import fastmlr  # noqa: E402
from fastmlr._core import compat  # noqa: E402
from fastmlr.integrations import LabelCollator, use_linear_loss  # noqa: E402

IDS = torch.tensor([[1, 7, 9, 4, 2], [1, 8, 2, 0, 0], [1, 30, 5, 2, 0]])
TARGETS = fastmlr.LabelIndices(torch.tensor([[3, 39], [0, -1], [-1, -1]]))


@pytest.fixture(autouse=True)
def _own_accelerate_state():
    with compat.own_accelerate_state():
        yield


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}


def with_dense_labels():
    dense = collate(rows())["labels"].to_dense(LABELS).float()
    return [row | {"labels": labels} for row, labels in zip(rows(), dense, strict=True)]


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "distilbert", "modernbert", "gpt2", "llama", "bart", "vit"]
)
def test_each_kind_of_head_gives_the_loss_and_is_saved_as_the_stock_model(kind, tmp_path):
    task = "ImageClassification" if kind == "vit" else "SequenceClassification"
    inputs = {"input_ids": IDS, "attention_mask": IDS != 0}
    inputs = {"pixel_values": torch.randn(3, 3, 8, 8)} if kind == "vit" else inputs
    stock, model = classifier(kind, task), classifier(kind, task)
    parameters, seed = list(model.parameters()), torch.get_rng_state()
    assert use_linear_loss(model) is model
    assert torch.equal(torch.get_rng_state(), seed)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]

    expected = asl(stock(**inputs).logits, TARGETS)
    torch.set_rng_state(seed)  # for the same dropout
    output = model(**inputs, labels=TARGETS)
    assert output[0] is output.loss
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected)
    (output.loss + expected).backward()
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-3, atol=1e-6)

    model.eval().save_pretrained(tmp_path)
    loaded, report = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(stock).__name__]
    assert loaded.config.problem_type == "multi_label_classification"
    torch.testing.assert_close(model(**inputs, labels=TARGETS).logits, loaded(**inputs).logits)


def test_every_way_of_calling_and_copying_keeps_the_loss():
    weights = torch.rand(LABELS) + 0.5
    model = use_linear_loss(use_linear_loss(classifier()), loss="bce", pos_weight=weights).eval()
    logits, dense = classifier().eval()(IDS).logits, TARGETS.to_dense(LABELS)
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=weights)(logits, dense.float())
    padded = fastmlr.LabelIndices(TARGETS.indices.masked_fill(TARGETS.indices < 0, -100))
    for twin in model, copy.deepcopy(model).float(), pickle.loads(pickle.dumps(model)):
        twin.load_state_dict(classifier().state_dict())
        assert twin.state_dict().keys() == classifier().state_dict().keys()
        for loss in (
            twin.forward(IDS, labels=TARGETS).loss,
            twin(IDS, labels=padded, return_dict=False)[0],
            twin(IDS, None, None, None, None, dense.long()).loss,
            twin(IDS, labels=dense.to_sparse()).loss,
        ):
            torch.testing.assert_close(loss, expected)
    assert len(model(IDS, labels=TARGETS, output_hidden_states=True).hidden_states) == 2


def test_a_layer_that_was_put_in_by_hand_comes_into_use():
    model, weights = classifier(), torch.full((LABELS,), 3.0)
    model.classifier = fastmlr.nn.LinearLoss(16, LABELS, loss="asl", class_weight=weights)
    expected = 3 * asl(model(IDS).logits, TARGETS)
    torch.testing.assert_close(use_linear_loss(model)(IDS, labels=TARGETS).loss, expected)


class Scaled(transformers.BertForSequenceClassification):
    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, **options)
        output.logits = 2 * output.logits
        return output


def with_replaced_forward():
    model = classifier()
    model.forward = model.forward
    return model


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, TypeError, "transformers classifier"),
        (lambda: classifier().bert, {}, TypeError, "AutoModelForSequenceClassification"),
        (lambda: classifier(task="TokenClassification"), {}, TypeError, "one row of logits"),
        (lambda: Scaled(classifier().config), {}, TypeError, "straight from its last layer"),
        (lambda: classifier(problem_type="regression"), {}, ValueError, "problem_type="),
        (with_replaced_forward, {}, ValueError, "call use_linear_loss before"),
        (classifier, {"loss": "mse"}, ValueError, "loss must be one of"),
        (classifier, {"negatives": 0}, ValueError, "negatives"),
    ],
)
def test_what_it_cannot_do_is_refused_and_the_model_kept(make, options, error, message):
    model = make()
    before = [(type(x), x.training) for x in model.modules()]
    with pytest.raises(error, match=message):
        use_linear_loss(model, **options)
    assert [(type(x), x.training) for x in model.modules()] == before


def test_labels_in_the_wrong_form_are_refused():
    with pytest.raises(ValueError, match="LabelCollator makes"):
        use_linear_loss(classifier())(IDS, labels=TARGETS.indices)
    for labels in [0, 1, 0, 0], [0.0, 1.0], 3:
        with pytest.raises(ValueError, match="lists of label numbers"):
            collate([{"x": 1, "labels": labels}])
    with pytest.raises(TypeError, match="DataCollatorWithPadding"):
        LabelCollator(transformers.BertTokenizer)


@pytest.mark.parametrize("negatives", [None, LABELS])  # a sample of them all is exact, and sparse
@pytest.mark.parametrize("parts", [1, 4])
def test_trainer_accumulates_and_clips(parts, negatives, tmp_path):
    model = use_linear_loss(classifier(), negatives=negatives)
    sizes = {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts}
    trainer(model, tmp_path, **sizes).train()
    assert_same_weights(model, trained_by_hand())


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("trainer_first", [False, True])
def test_accumulation_does_not_scale_the_gradient(trainer_first, dense, tmp_path):
    model = classifier() if trainer_first else use_linear_loss(classifier())
    data, options = (with_dense_labels(), {"data_collator": None}) if dense else (None, None)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    run = trainer(model, tmp_path, data, options, **sizes, max_steps=1, max_grad_norm=0)
    use_linear_loss(model)
    run.train()
    stock, batch = classifier(), collate(rows())
    asl(stock(batch["input_ids"]).logits, batch["labels"]).backward()
    torch.optim.SGD(stock.parameters(), run.args.learning_rate).step()
    assert_same_weights(model, stock)


def test_a_column_of_known_labels_reaches_the_loss(tmp_path):
    data = [row | {"known": [*row["labels"], *range(20)], "id": "dropped"} for row in rows()]
    model = use_linear_loss(classifier())
    trainer(model, tmp_path, data).train()
    assert_same_weights(model, trained_by_hand(collate(data)["known"]))


def test_evaluation_is_unsampled_and_its_labels_suit_the_metrics(tmp_path):
    def figures(x):
        return {"map": fastmlr.metrics.mean_average_precision(x.label_ids, x.predictions)}

    model, batch = use_linear_loss(classifier(), negatives=2), collate(rows())
    run = trainer(model, tmp_path, None, {"compute_metrics": figures}, per_device_eval_batch_size=2)
    result, logits = run.evaluate(rows()), classifier().eval()(batch["input_ids"]).logits
    assert result["eval_loss"] == pytest.approx(asl(logits, batch["labels"]).item(), rel=1e-5)
    assert result["eval_map"] == fastmlr.metrics.mean_average_precision(batch["labels"], logits)
    assert torch.equal(run.predict(rows()).label_ids.indices, batch["labels"].indices)


def test_the_default_optimiser_trains_a_sampled_head(tmp_path):
    fastmlr._core.sparse_gradients.guard_optimisers()
    models = [use_linear_loss(classifier(), negatives=x) for x in (None, LABELS)]
    models[1] = copy.deepcopy(models[1])
    default = transformers.TrainingArguments(str(tmp_path), use_cpu=True).optim
    for model in models:
        trainer(model, tmp_path, optim=default, learning_rate=0.01, adam_epsilon=1e-4).train()
    assert_same_weights(*models)


def test_row_adam_updates_the_sample_alone_and_resumes_exactly(tmp_path):
    def train(resume=None):
        model = use_linear_loss(classifier(), loss="bce", negatives=2)
        options = {"optimizer_cls_and_kwargs": (fastmlr.optim.RowAdam, {"lr": 0.01})}
        saving = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
        trainer(model, tmp_path, None, options, **saving).train(resume)
        return model

    whole = train()
    changed = (whole.classifier.weight != classifier().classifier.weight).any(dim=1)
    assert 2 <= changed.sum() <= 12 + 3 * 2
    resumed = train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_stream_of_rows_trains_in_mixed_precision(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows())

    model = use_linear_loss(classifier(), negatives=LABELS)
    trainer(model, tmp_path, Stream(), bf16=True).train()
    start = classifier().classifier.weight
    steps = [x.classifier.weight - start for x in (model, trained_by_hand())]
    assert (steps[0] - steps[1]).norm() < 0.05 * steps[1].norm()


def test_the_example_fine_tunes_minilm(tmp_path, monkeypatch, capsys):
    path = str(Path(__file__).parents[2] / "examples" / "fine_tune_minilm.py")
    monkeypatch.setattr(sys, "argv", [path, "--steps=3", f"--out={tmp_path}"])
    runpy.run_path(path, run_name="__main__")
    before, after = map(float, re.findall(r": loss ([\d.]+), P", capsys.readouterr().out))
    assert after < before
    tag = transformers.pipeline("text-classification", str(tmp_path))
    assert tag("Return the length of a list.")[0]["label"].isidentifier()


def test_torchs_norm_adds_up_the_repeats_in_a_sparse_gradient():
    use_linear_loss(classifier(), negatives=1)
    for places in [0, 2, 3], [2, 0, 2]:
        x = torch.sparse_coo_tensor([places], torch.randn(3, 4), (5, 4), check_invariants=True)
        for order in 2, torch.inf:
            norms = (torch.linalg.vector_norm(y, order) for y in (x, x.to_dense()))
            torch.testing.assert_close(*norms)


def test_a_sampled_batch_may_have_no_label():
    batch = collate([{"input_ids": IDS[0], "labels": torch.tensor([], dtype=torch.int64)}])
    loss = use_linear_loss(classifier(), negatives=LABELS)(**batch).loss
    torch.testing.assert_close(loss, asl(classifier()(IDS[:1]).logits, torch.zeros(1, LABELS)))
