"""`LabelIndices` goes wherever a batch goes."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributed.utils import _recursive_to
from torch.utils.data._utils.pin_memory import pin_memory

from fastmlr import LabelIndices, linear_loss, metrics

INDICES = torch.tensor([[2, 0, 2], [1, -1, -1], [-1, 4, 3]])
META = torch.device("meta")


@pytest.fixture(params=[False, True], ids=["listed", "inverted"])
def labels(request):
    return ~LabelIndices(INDICES) if request.param else LabelIndices(INDICES)


def by_ddp(batch):
    return _recursive_to(batch, META, False)[0]


def by_accelerate(batch):
    return pytest.importorskip("accelerate.utils").send_to_device(batch, META, non_blocking=True)


def by_trainer(batch):
    prepare = pytest.importorskip("transformers").Trainer._prepare_input
    trainer = SimpleNamespace(args=SimpleNamespace(device=META), is_deepspeed_enabled=False)
    trainer._prepare_input = lambda data: prepare(trainer, data)
    return trainer._prepare_input(batch)


@pytest.mark.parametrize("move", [by_ddp, by_accelerate, by_trainer, pin_memory])
def test_it_moves_with_a_batch(move, labels, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x.to(META))  # pinning needs a GPU
    moved = move({"labels": labels})["labels"]
    assert type(moved) is type(labels)
    assert moved.indices.is_meta


def test_accelerate_can_describe_it_to_other_processes(labels):
    utils = pytest.importorskip("accelerate.utils")
    described = pickle.loads(pickle.dumps(utils.get_data_structure(labels)))
    made = utils.initialize_tensors(described)
    assert (type(made), made.indices.shape) == (type(labels), INDICES.shape)


def test_copies_and_pickles_are_the_same_labels(labels):
    for twin in copy.deepcopy(labels), pickle.loads(pickle.dumps(labels)), ~~labels:
        assert torch.equal(twin.to_dense(5), labels.to_dense(5))
        assert twin != labels


@pytest.mark.parametrize("wrong", [None, [[1]], np.array([[1]]), torch.ones(1, 1)])
def test_only_a_tensor_of_integers_is_taken(wrong):
    with pytest.raises(TypeError, match="int64 or int32"):
        LabelIndices(wrong)


def test_it_can_be_made_in_compiled_code(labels):
    hidden, weight = torch.randn(3, 4), torch.randn(5, 4)

    def loss(given, unknown):
        return linear_loss(hidden, weight, given, known=~LabelIndices(unknown))

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert compiled(labels, INDICES[:, 1:]) == loss(labels, INDICES[:, 1:])


def test_metrics_take_it_as_truth_prediction_and_mask(labels):
    scores, weights = torch.randn(3, 6), np.arange(1, 7)
    predicted, known = LabelIndices(scores.topk(2).indices), ~LabelIndices(INDICES[:, 1:2])
    truth, guesses, mask = (x.to_dense(6) for x in (labels, predicted, known))
    expected = metrics.summary(truth, scores, guesses, known=mask)
    assert metrics.summary(labels, scores, predicted, known=known) == expected
    assert metrics.macro_f1(labels, guesses, known=~known) == metrics.macro_f1(
        truth, guesses, known=~mask
    )
    for metric in metrics.ranking_loss, metrics.mean_average_precision, metrics.one_error:
        assert metric(labels, scores.tolist()) == metric(truth, scores)
    for metric in metrics.psp_at_k, metrics.psndcg_at_k:
        assert metric(labels, scores, 2, weights) == metric(truth, scores, 2, weights)
    padded = type(labels)(INDICES.masked_fill(INDICES < 0, -100))
    assert metrics.ndcg_at_k(padded, scores, 3) == metrics.ndcg_at_k(truth, scores, 3)


def test_metrics_refuse_a_label_past_the_scores_and_an_unknown_width(labels):
    with pytest.raises(ValueError, match=r"truth must hold labels in \[0, 4\)"):
        metrics.precision_at_k(labels, torch.randn(3, 4), 1)
    with pytest.raises(ValueError, match="number of labels cannot be told"):
        metrics.macro_f1(labels, labels)
