"""What users store, built through public names only, and what each object computes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse

import fastmlr
from fastmlr import dcspe, nn

LABELS = ["cat", "dog", "bird", "fish", "tree"]
WORDS = ["Purring", "barks", "wings", "Gills", "leaves", "C++", "猫", "naïve", "a", "b", "c", "d"]
FEATURES = [f"f{column}" for column in range(12)]


@dataclass(frozen=True)
class Case:
    """Both functions take the recorded inputs; `observe` takes the object before them."""

    build: Callable
    observe: Callable
    has_state_dict: bool = False


def draw_inputs():
    random = np.random.default_rng(0)
    x = random.normal(size=(66, 12))
    y = (x[:, :5] + 0.5 * random.normal(size=(66, 5)) > 0.3).astype(np.int64)
    x[3, 2] = np.nan
    mostly_zeros = np.nan_to_num(x) * (random.random(x.shape) < 0.1)
    mostly_zeros[:, 0] = x[:, 0]  # one full column, which a sparse scaler has to centre
    distances = random.random((5, 5))
    arrays = {
        "x": x[:60],
        "new_x": x[60:],
        "sparse_x": mostly_zeros[:60],
        "new_sparse_x": mostly_zeros[60:],
        "y": y[:60],
        "known": random.random((60, 5)) < 0.8,
        "indices": np.array([[0, 1, 3], [1, 0, 2], [2, 4, 4], [3, 0, 1], [4, 2, 0]]),
        "values": random.random((5, 3)) / 3,
        "p": random.normal(size=(5, 4)),
        "e": random.normal(size=(5, 4)),
        "dissimilarity": (distances + distances.T) * (1 - np.eye(5)),
        "logits": 2 * random.normal(size=(3, 5)),
        "teacher": random.random((3, 5)),
    }
    return {name: x.astype(np.float32) if x.dtype == float else x for name, x in arrays.items()}


def as_tensors(inputs):
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}
    batch = {"targets": tensors["y"][:3], "mask": tensors["known"][:3], "hidden": tensors["p"][:3]}
    return tensors | batch | {"rows": torch.arange(3)}


def graph(inputs):
    return fastmlr.LabelGraph(torch.tensor(inputs["indices"]), torch.tensor(inputs["values"]))


def ragged_graph(inputs):
    return fastmlr.LabelGraph.from_matrix(graph(inputs).to_dense().triu())


def results_and_gradients(function, arguments, parameters=()):
    """The outputs, and the gradients of the first argument and of the named parameters."""
    leaves = dict(parameters)
    if arguments and arguments[0].is_floating_point():
        leaves["input"] = arguments[0].clone().requires_grad_()
        arguments = [leaves["input"], *arguments[1:]]
    results = function(*arguments)
    results = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    observed = {f"output {place}": x for place, x in enumerate(results)}
    if leaves:
        total = sum(x.sin().sum() for x in results)  # a plain sum would hide a permuted gradient
        gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        observed |= {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
    return observed


# Modules and graphs


def module_case(build, *argument_names):
    def observe(module, inputs):
        arguments = [as_tensors(inputs)[name] for name in argument_names]
        return results_and_gradients(module.eval(), arguments, module.named_parameters())

    def build_and_use(inputs):  # a module that has run holds caches that a new one lacks
        module = build(inputs)
        observe(module, inputs)
        return module

    return Case(build_and_use, observe, has_state_dict=True)


def label_loss_case(loss, **options):
    return module_case(lambda _: loss(**options), "logits", "targets", "mask")


def scheduled_loss_case(build, **schedule):
    def observe(loss, inputs):
        tensors = as_tensors(inputs)
        arguments = [tensors["logits"], tensors["targets"]]
        return results_and_gradients(lambda *x: loss(*x, **schedule), arguments)

    return Case(lambda _: build(), observe, has_state_dict=True)


def weighted_linear_loss(_):
    weights = {"pos_weight": torch.arange(1.0, 6), "class_weight": torch.arange(5.0, 0, -1)}
    return nn.LinearLoss(4, 5, loss=nn.PartialBCELoss(), smoothing=0.1, **weights)


def network_case(**options):
    def observe(network, inputs):
        tensors = as_tensors(inputs)
        return results_and_gradients(
            lambda x: (*network.eval()(x), network.embed_labels(tensors["targets"].float())),
            [tensors["new_x"]],
            network.named_parameters(),
        )

    return Case(lambda _: dcspe.DCSPENetwork(12, 5, 3, hidden_size=4, **options), observe, True)


def observe_geometry(geometry, inputs):
    return results_and_gradients(geometry, [as_tensors(inputs)["y"][:6], torch.arange(6)])


def observe_graph(label_graph, inputs):
    learned = [("values", label_graph.values)] if label_graph.values.requires_grad else []
    tensors = as_tensors(inputs)
    return results_and_gradients(
        lambda h: (fastmlr.propagate(label_graph, h), fastmlr.sasc(label_graph, h.T)),
        [tensors["p"]],
        learned,
    ) | {
        "dense": label_graph.to_dense(),
        "softmax": label_graph.softmax(0.5).values,
        "indices": label_graph.indices,
    }


def graph_with_cached_transpose(inputs):
    learned = graph(inputs)
    learned.values.requires_grad_()
    observe_graph(learned, inputs)  # the backward pass builds the transpose
    return learned


MODULES = {
    "LabelGraph": Case(graph, observe_graph),
    "LabelGraph-transposed": Case(graph_with_cached_transpose, observe_graph),
    "GraphConv-narrowing": module_case(lambda x: nn.GraphConv(graph(x), 4, 2), "p"),
    "GraphConv-widening": module_case(
        lambda x: nn.GraphConv(graph(x), 4, 6, negative_slope=0.1), "p"
    ),
    "SemanticAssociation": module_case(lambda x: nn.SemanticAssociation(graph(x), 4), "p"),
    "StressLoss": module_case(lambda _: nn.StressLoss(reduction="sum"), "p", "dissimilarity"),
    "DCCALoss": module_case(lambda _: nn.DCCALoss(alpha=0.25), "p", "e"),
    "SPLCLoss": label_loss_case(nn.SPLCLoss, margin=0.5, gamma=1, threshold=0.3),
    "HillLoss": label_loss_case(nn.HillLoss, margin=0.5, gamma=1, weight=2, reduction="none"),
    "LSANLoss": label_loss_case(nn.LSANLoss, smoothing=0.2),
    "PartialBCELoss": label_loss_case(nn.PartialBCELoss, reduction="sum"),
    "AsymmetricLoss": label_loss_case(nn.AsymmetricLoss, gamma_negative=4, clip=0.1),
    "ConsistencyLoss": module_case(
        lambda _: nn.ConsistencyLoss(2), "logits", "teacher", "teacher", "targets", "mask"
    ),
    "DistillationLoss": module_case(lambda x: nn.DistillationLoss(graph(x)), "logits", "teacher"),
    "SquaredHingeLoss": label_loss_case(nn.SquaredHingeLoss, reduction="sum"),
    "LargeLoss": scheduled_loss_case(lambda: nn.LargeLoss("reject", share=0.3), epoch=2),
    "GRLoss": scheduled_loss_case(nn.GRLoss, progress=0.5),
    "ROLELoss": module_case(
        lambda x: nn.ROLELoss(torch.tensor(x["y"][:3]), expected_positives=2), "logits", "rows"
    ),
    "LinearLoss": module_case(lambda _: nn.LinearLoss(4, 5, loss="asl"), "hidden", "targets"),
    "LinearLoss-weighted": module_case(weighted_linear_loss, "hidden", "targets", "mask"),
    "LabelGraph-frozen": Case(lambda x: graph(x).frozen(), observe_graph),
    "LabelGraph-ragged": Case(ragged_graph, observe_graph),
    "GraphConv-ragged": module_case(lambda x: nn.GraphConv(ragged_graph(x), 4, 2), "p"),
    "Codebook": Case(
        lambda x: fastmlr.Codebook(torch.tensor(x["e"]), metric="cosine"),
        lambda book, x: fastmlr.nearest(torch.tensor(x["p"]), book, 2),
    ),
    "LabelIndices": Case(
        lambda x: ~fastmlr.LabelIndices(torch.tensor(x["indices"])),
        lambda labels, _: labels.to_dense(6),
    ),
    "DCSPELoss": module_case(lambda _: dcspe.DCSPELoss(lam=2), "p", "e", "dissimilarity"),
    "DCSPENetwork": network_case(hidden_layers=2, dropout=0.25),
    "DCSPENetwork-paper": network_case(paper=True),
    "LabelGeometry": Case(lambda _: dcspe.LabelGeometry(), observe_geometry, True),
    "LabelGeometry-paper": Case(
        lambda x: dcspe.LabelGeometry(x["y"], n_neighbors=2), observe_geometry, True
    ),
}


# DCSPE


def training_rows(kind, inputs):
    """The arguments of `fit`, and new rows of the same kind."""
    x, y, new_x = inputs["x"], inputs["y"], inputs["new_x"]
    if kind == "sparse":
        x, y, new_x = map(sparse.csr_array, (inputs["sparse_x"], y, inputs["new_sparse_x"]))
    elif kind == "frames":
        x, new_x = (pd.DataFrame(rows, columns=FEATURES) for rows in (x, new_x))
        y = pd.DataFrame(y, columns=LABELS)
    elif kind == "classes":
        y = np.array(["no", "ja", "sí"])[y[:, :2].sum(axis=1)]
    elif kind == "texts":
        x, new_x = pd.Series(as_texts(x), name="body"), as_texts(new_x)
        y = pd.Series(as_lists(y, LABELS), name="topics")
    elif kind == "numbered":
        y = as_lists(y, [0, 2, 3, 7, 11])
    elif kind == "weighted":  # with a column that is always 0, and few known labels
        x, new_x = (np.insert(rows, 4, 0, axis=1) for rows in (x, new_x))
        weights = np.arange(len(x)) % 4
        return {"X": x, "y": y, "known": ~inputs["known"], "sample_weight": weights}, new_x
    return {"X": x, "y": y, "known": inputs["known"] if kind == "unknown" else None}, new_x


def as_lists(y, names):
    return [[name for name, present in zip(names, row, strict=True) if present] for row in y]


def as_texts(x):
    return [" ".join(words) for words in as_lists(np.nan_to_num(x) > 0.2, WORDS)]


def small_dcspe(**options):
    sizes = {"hidden_size": 8, "epochs": 12, "batch_size": 30, "n_neighbors": 3}
    # Every row votes, so that rounding cannot choose between two that are equally near.
    return fastmlr.DCSPE(3, **sizes, n_voters=60, learning_rate=0.03, random_state=0, **options)


def observe_dcspe(model, new_x):
    fitted = ["classes_", "feature_names_", "label_names_", "n_features_in_", "history_"]
    fitted += ["lam_", "lam_scores_", "threshold_", "vote_share_"]
    methods = ["predict", "predict_proba", "transform"]
    return (
        {name: getattr(model, name) for name in fitted}
        | {name: getattr(model, name)(new_x) for name in methods}
        | {
            "top scores": model.predict_topk(new_x, 2)[0],
            "neighbours": model.neighbours(0),
            "arguments": model.get_params(),
        }
    )


def dcspe_case(kind, **options):
    return Case(
        lambda inputs: small_dcspe(**options).fit(**training_rows(kind, inputs)[0]),
        lambda model, inputs: observe_dcspe(model, training_rows(kind, inputs)[1]),
    )


# Each name ends in its kind of rows.
ESTIMATORS = {
    "DCSPE-default-dense": dcspe_case("dense", hidden_layers=2),
    "DCSPE-default-sparse": dcspe_case("sparse", threshold=0.36),
    "DCSPE-default-unknown": dcspe_case("unknown"),
    "DCSPE-default-frames": dcspe_case("frames", vote_share=0.25, threshold=0.4),
    "DCSPE-default-classes": dcspe_case("classes"),
    "DCSPE-default-texts": dcspe_case("texts"),
    "DCSPE-default-numbered": dcspe_case("numbered", linear_share=0),
    "DCSPE-default-weighted": dcspe_case("weighted"),
    "DCSPE-paper-dense": dcspe_case("dense", preset="paper", lam=[1.0, 100.0]),
    "DCSPE-paper-sparse": dcspe_case("sparse", preset="paper", lam=10.0),
    "DCSPE-unfitted-dense": Case(
        lambda _: small_dcspe(preset="paper", lam=3.0), lambda model, _: model.get_params()
    ),
}


# Data and results


def table_case(file, text, **options):
    def build(_):
        Path(file).write_text(text)
        return fastmlr.data.load_tabular(file, **options)

    def observe(table, _):
        names = ("X", "Y", "known", "feature_names", "label_names")
        return {name: getattr(table, name) for name in names} | {"sparse": sparse.issparse(table.X)}

    return Case(build, observe)


def wide_table(_):
    """Its features are too many to be named one by one."""
    Path("wide.txt").write_text("2 200000 2\n0 0:1.5 199999:2\n0,1 1:3\n")
    return fastmlr.data.load_tabular("wide.txt")


def bench_report(_):
    return fastmlr.testing.bench("dcca_penalty", shape={"n": 8, "m": 4}, seconds=0)


def observe_bench_report(report, _):
    (row,) = report.results
    return [report.passed, row.best_torch, row.ours.median, "dcca_penalty" in repr(report)]


def image_set(_):
    Path("photos.csv").write_text("path,cat,dog\na.png,1,0\nb.png,,1\n")
    return fastmlr.data.load_images("photos.csv")


def observe_image_set(photos, _):
    return {
        "paths": [path.name for path in photos.paths],
        "class_names": photos.class_names,
        "Y": photos.Y,
        "known": photos.known,
        "subset": copy.deepcopy(photos).subset([1]).known,
    }


RESULTS = {
    "Table-dense": table_case("a.csv", "u,v,cat,dog\n1.5,,1,0\n2,3,,1\n", labels="cat,dog"),
    "Table-sparse": table_case("a.txt", "2 3 2\n0 0:1.5 2:2\n0,1 1:3\n"),
    "Table-wide": Case(wide_table, lambda table, _: [table.X.shape, table.feature_names[-1]]),
    "Known": Case(
        lambda x: RESULTS["Table-dense"].build(x).sparse_known, lambda known, _: np.asarray(known)
    ),
    "CheckReport": Case(
        lambda _: fastmlr.testing.check("dcca_penalty", shape={"n": 8, "m": 4}),
        lambda report, _: [report.passed, len(report.failures), "dcca_penalty" in repr(report)],
    ),
    "BenchReport": Case(bench_report, observe_bench_report),
    "ImageSet": Case(image_set, observe_image_set),
    "PrecisionRecallF1": Case(
        lambda x: fastmlr.metrics.precision_recall_f1(x["y"], x["known"], average=None),
        lambda scores, _: scores._asdict(),
    ),
}
