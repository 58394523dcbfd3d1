import copy
import io
import pickle

import pytest
import torch
from support import assert_same_bits

from fastmlr import Codebook, linear_topk, nearest, reference
from fastmlr.ops._runtime import cpu, routing

OP = "nearest"
METRICS = ["euclidean", "cosine"]


@pytest.mark.parametrize("metric", METRICS)
def test_it_keeps_its_own_rows_and_metric(metric, backend, device):
    queries, rows = torch.randn(43, 9, device=device).split([3, 40])
    expected = nearest(queries, rows, 4, metric=metric, backend=backend)
    book = Codebook(rows.requires_grad_(), metric=metric, backend=backend)
    rows.detach().neg_()
    assert (book.metric, book.shape, book.device) == (metric, (40, 9), rows.device)
    assert_same_bits(nearest(queries, book, 4, backend=backend), expected)
    assert_same_bits(nearest(queries, book, 4, metric=metric, backend=backend), expected)


@pytest.mark.parametrize("function", [nearest, reference.nearest])
@pytest.mark.parametrize(("own", "named"), [METRICS, METRICS[::-1]])
def test_naming_another_metric_is_an_error(own, named, function):
    with pytest.raises(ValueError, match=f"^metric must be the Codebook's, '{own}'.*got '{named}'"):
        function(torch.ones(1, 2), Codebook(torch.ones(3, 2), metric=own), 1, metric=named)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rows", [[1.0]], TypeError),
        ("rows", torch.ones(3, 2, dtype=torch.int64), TypeError),
        ("rows", torch.ones(3), ValueError),
        ("rows", torch.ones(0, 2), ValueError),
        ("rows", torch.ones(1, 1).expand(2**31, 1), ValueError),
        ("metric", "dot", ValueError),
        ("backend", "cuda", ValueError),
    ],
)
def test_a_wrong_argument(name, value, error):
    with pytest.raises(error, match=f"^{name} must .*, got "):
        Codebook(**{"rows": torch.ones(3, 2), name: value})


def test_queries_must_match_it():
    book = Codebook(torch.ones(3, 2))
    with pytest.raises(ValueError, match=r"^codebook must have shape \[3, 4\]"):
        nearest(torch.ones(1, 4), book, 1)
    with pytest.raises(ValueError, match=r"^codebook must be on the device of queries"):
        nearest(torch.ones(1, 2), book.to("meta"), 1)
    assert book.to("cpu") is book


def test_float64_rows_stay_float64():
    book = Codebook(torch.tensor([[1.0], [1 - 1e-12]], dtype=torch.float64))
    assert nearest(torch.zeros(1, 1), book, 1)[1].item() == 1


def through_torch_save(book):
    file = io.BytesIO()
    torch.save({"book": book}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["book"]


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "carry", [lambda x: pickle.loads(pickle.dumps(x)), through_torch_save, copy.deepcopy, copy.copy]
)
def test_it_is_carried_to_another_instruction_set(carry, instruction_set, monkeypatch):
    queries, rows = torch.randn(903, 40).split([3, 900])
    book = Codebook(rows, metric="cosine")
    monkeypatch.setenv("FASTMLR_CPU_ISA", instruction_set)
    expected = nearest(queries, rows, 4, metric="cosine")
    with routing.forcing("int8"):
        assert_same_bits(nearest(queries, carry(book), 4), expected)
        assert_same_bits(nearest(queries, book, 4), expected)


def test_a_pickle_holds_the_rows_once_under_the_public_name():
    stored = pickle.dumps(Codebook(torch.randn(5000, 100)[:1000]))
    assert b"fastmlr.ops" not in stored
    assert len(stored) < 1.01 * 4 * 1000 * 100


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_used_and_made_in_a_compiled_function(dynamic, device):
    def search(queries, book, rows):
        made = Codebook(rows)
        return nearest(queries, book, 3), linear_topk(queries, made, 2, exclude=own)

    torch.compiler.reset()
    compiled = torch.compile(search, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    own = torch.arange(5, device=device)[:, None]
    for n, metric in [(70, "cosine"), (70, "cosine"), (200, "euclidean")]:  # each a new Codebook
        rows = torch.randn(n, 20, device=device)
        arguments = rows[:5], Codebook(rows, metric=metric), rows
        assert_same_bits(compiled(*arguments), search(*arguments))


def test_one_made_under_inference_mode_serves_training(device):
    with torch.inference_mode():
        book = Codebook(torch.eye(3, device=device))
    queries = torch.eye(3, device=device, requires_grad=True)
    queries[nearest(queries, book, 1)[1]].sum().backward()
    assert queries.grad.sum() == 9
