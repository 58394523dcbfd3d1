"""Run by torchrun. Each check compares two processes with one, which it also computes itself."""

import json
import runpy
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastmlr
from fastmlr import LabelIndices
from fastmlr.distributed import ShardedLinearLoss, clip_grad_norm_, data_parallel, whole_state_dict

LABELS, WIDTH, ROWS = 41, 8, 7
NEAR = {"rtol": 1e-4, "atol": 1e-6}


class Tagger(nn.Module):
    def __init__(self, head=fastmlr.nn.LinearLoss, labels=LABELS, **options):
        super().__init__()
        self.body, self.head = nn.Linear(5, WIDTH), head(WIDTH, labels, **options)

    def forward(self, x, *labels, **options):
        return self.head(self.body(x).tanh(), *labels, **options)


def batch(rows=ROWS):
    return torch.randn(rows, 5), torch.randint(-1, LABELS, (rows, 3))


def own(first_rows):
    return slice(first_rows, None) if dist.get_rank() else slice(first_rows)


def whole_and_sharded(**options):
    whole, sharded = Tagger(**options), Tagger(ShardedLinearLoss, **options)
    sharded.load_state_dict(whole.state_dict())
    return whole, sharded


def assert_same_in_both(x):
    dist.all_gather(both := [torch.empty_like(x) for _ in range(2)], x.detach())
    assert torch.equal(*both)


def check_a_graph_is_broadcast(_):
    def layer(seed):
        torch.manual_seed(seed)
        return fastmlr.nn.SemanticAssociation(fastmlr.topk_prior(torch.randn(30, 4), 3), 4)

    first, model, h = layer(0), layer(dist.get_rank()), torch.ones(30, 4).cumsum(0)
    model(h)
    wrapped = DistributedDataParallel(model)
    for _ in range(2):
        out, graph = wrapped(h), model.layers[0].graph
        (out + wrapped(h)).sum().backward()
        assert torch.equal(out, first(h))
        assert model.layers[0].graph is graph


def check_ddp_averages_dense_and_sparse_gradients(_):
    for negatives, unused in (None, False), (4, False), (4, True):
        torch.manual_seed(9)
        model, (x, labels) = Tagger(negatives=negatives), batch(8)
        parts = [(x[i : i + 2], LabelIndices(labels[i : i + 2])) for i in range(0, 8, 2)]

        def backward(module, part, parts=parts):
            torch.manual_seed(part)
            module(*parts[part]).backward()

        for part in range(4):
            backward(model, part)
        expected = [p.grad.to_dense() / 2 for p in model.parameters()]
        wrapped = DistributedDataParallel(model, find_unused_parameters=unused)
        for _ in range(3):  # it rebuilds its buckets after the first
            model.zero_grad()
            with wrapped.no_sync():
                backward(wrapped, dist.get_rank())
            backward(wrapped, 2 + dist.get_rank())
            assert_close([p.grad.to_dense() for p in model.parameters()], expected, **NEAR)
            assert model.head.weight.grad.is_sparse == (negatives is not None)
        fastmlr.optim.RowAdam(model.parameters()).step()
        assert_same_in_both(model.head.weight)


def check_shards_train_as_the_whole_layer(_):
    forms = {
        "indices": lambda x: LabelIndices(x[:, (x >= 0).any(dim=0)]),  # of each one's own width
        "dense": lambda x: LabelIndices(x).to_dense(LABELS),
        "sparse": lambda x: LabelIndices(x).to_dense(LABELS).float().to_sparse(),
    }
    weights = {"pos_weight": torch.rand(LABELS) + 1, "class_weight": torch.rand(LABELS)}
    for form, first_rows, options in [
        ("indices", 3, {}),
        ("indices", 0, {"loss": "asl", "reduction": "sum", **weights}),
        ("indices", 6, {"negatives": 2 * LABELS, "bias": False}),
        ("dense", 2, {"loss": fastmlr.nn.AsymmetricLoss(reduction="sum")}),
        ("sparse", 5, {"smoothing": 0.1}),
    ]:
        torch.manual_seed(9)
        whole, sharded = whole_and_sharded(**options)
        runs = [(whole, slice(None)), (data_parallel(sharded), own(first_rows))]
        for step in range(3):
            torch.manual_seed(step)
            (x, labels), unknown, weight = batch(), batch()[1], torch.rand(ROWS)
            labels[:3, 2], losses = -1, []
            for model, rows in runs:
                model.zero_grad()
                given = forms[form](labels[rows]), ~LabelIndices(unknown[rows])
                losses.append(model(x[rows], *given, row_weight=weight[rows]))
                (3 * losses[-1]).backward()
            assert_close(*losses, **NEAR)
            norm = fastmlr.optim.clip_grad_norm_(whole.parameters(), 0.01)
            assert norm > 0.01
            assert_close(clip_grad_norm_(sharded, 0.01), norm, **NEAR)
            for model, _ in runs:
                torch.optim.SGD(model.parameters(), lr=10).step()
        assert_close(dict(whole_state_dict(runs[1][0])), dict(whole.state_dict()), **NEAR)
        assert_same_in_both(sharded.body.weight)


def check_sampled_shards_are_unbiased(_):
    (whole, sharded), (x, labels) = whole_and_sharded(negatives=8), batch(2)
    given = x[own(1)], LabelIndices(labels[own(1)])
    losses = torch.stack([sharded(*given) for _ in range(30)])
    exact = whole.eval()(x, LabelIndices(labels))
    assert 0 < (losses.mean() - exact).abs() < 4 * losses.std() / 30**0.5
    assert_close(sharded.eval()(*given), exact)
    sharded.train()(*given).backward()
    assert 4 <= len(sharded.head.shard.weight.grad.coalesce().values()) <= 4 + 6


def check_topk_across_shards(_):
    whole, sharded = Tagger(), Tagger(ShardedLinearLoss)
    for x in whole.head.parameters():
        x.data = (4 * x.data).round()  # for ties
    sharded.load_state_dict(whole.state_dict())
    hidden, exclude = torch.randn(ROWS, WIDTH).round(), torch.randint(-1, LABELS, (ROWS, 6))
    for k, first_rows, left_out in (1, 3, None), (5, 0, exclude), (LABELS, 4, exclude):
        rows, head = own(first_rows), whole.head
        expected = fastmlr.linear_topk(hidden, head.weight, k, bias=head.bias, exclude=left_out)
        found = sharded.head.topk(hidden[rows], k, exclude=left_out if k == 1 else exclude[rows])
        assert_close(found, tuple(x[rows] for x in expected), rtol=0, atol=0)


def check_a_shard_is_never_taken_for_another(folder):
    saved, other = (ShardedLinearLoss(WIDTH, 40) for _ in range(2))  # shards of one shape
    dcp.save(saved.state_dict(), checkpoint_id=folder / "dcp")
    dcp.load(other.state_dict(), checkpoint_id=folder / "dcp")
    assert torch.equal(other.shard.weight, saved.shard.weight)
    dist.all_gather_object(states := [None, None], saved.state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict(states[1 - dist.get_rank()])
    with pytest.raises(ValueError, match=r"weight must have shape \[40, 8\]"):
        other.load_state_dict(nn.Linear(WIDTH, 41).state_dict())
    with pytest.raises(RuntimeError, match="data_parallel"):
        DistributedDataParallel(other)(torch.ones(1, WIDTH), torch.zeros(1, 40))


def check_a_bad_label_in_one_process_raises_in_both(_):
    head, hidden = ShardedLinearLoss(WIDTH, LABELS), torch.ones(1, WIDTH)
    with pytest.raises(ValueError, match=f"got {LABELS}"):
        head(hidden, LabelIndices(torch.tensor([[LABELS * dist.get_rank()]])))
    assert head(hidden, LabelIndices(torch.zeros(1, 0, dtype=torch.int64))) > 0
    with pytest.raises(ValueError, match="out_features"):
        ShardedLinearLoss(WIDTH, 1)


def check_the_example(_):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharded_labels.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)
        alone = example["train"]()
    assert example["train"](dist.get_rank(), 2) == pytest.approx(alone, rel=1e-4)


def check_trainer(folder):
    import classifier_support as support

    expected, data = support.trained_by_hand().eval(), support.rows(7)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    for negatives in None, support.LABELS:
        model = fastmlr.integrations.use_linear_loss(support.classifier(), negatives=negatives)
        run = support.trainer(model, folder, **sizes, per_device_eval_batch_size=2)
        run.train()
        assert isinstance(run.model_wrapped, DistributedDataParallel)
        support.assert_same_weights(model, expected)
        logits, labels, _ = run.predict(data)
        whole = support.collate(data)
        assert_close(torch.tensor(logits), expected(whole["input_ids"]).logits, rtol=0, atol=1e-4)
        assert torch.equal(labels.indices, whole["labels"].indices)


CHECKS = [name for name in dir() if name.startswith("check_")]

if __name__ == "__main__":
    from datetime import timedelta

    folder, failures = Path(sys.argv[1]), {}
    sys.path.append(str(Path(__file__).parents[1]))
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name in CHECKS:
        torch.manual_seed(0)
        try:
            globals()[name](folder)
            failures[name] = ""
        except BaseException:  # as pytest's own failure is one
            failures[name] = traceback.format_exc()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
