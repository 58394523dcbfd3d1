"""A fitted estimator's parts as JSON and tensors, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.data.names import Numbered, column_names, numbered
from fastmlr.dcspe._arrays import compressed
from fastmlr.dcspe._decoding import Decoder
from fastmlr.dcspe._linear_model import LinearModel
from fastmlr.dcspe._methods import METHODS
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._scaling import Scaler
from fastmlr.labels import Known, LabelMatrix

# Version 2 added what a model may lack: `scaler.kept`, `weights`, `linear`, features named by a
# range, and for texts `idf` and `text_fields`. It keeps the mask as `listed` and `lists_unknown`,
# where version 1 stored each unknown entry among the labels, as a fraction.
KIND, FORMAT_VERSION = "dcspe", 2
_COLUMNS = ("means", "offsets", "scales")
_CSR = ("data", "indices", "indptr")
# The format tells the method by the network's flag `paper`, and has these keys for both.
_METHOD_OF_FLAG = {False: METHODS["default"], True: METHODS["paper"]}
_UNUSED_CHOICES = {"n_voters": 1, "vote_share": 0.5, "threshold": 0.5}


def flatten(scaler: Scaler, decoder: Decoder) -> tuple[dict[str, Any], dict[str, Tensor]]:
    network = decoder.network
    hidden_size, n_components = network.latent.weight.shape
    description = {
        "network": {
            "n_features": len(scaler.means),
            "n_labels": decoder.labels.shape[1],
            "n_components": n_components,
            "hidden_size": hidden_size,
            "hidden_layers": len(network.hidden),
            "dropout": network.dropout,
            "input_dropout": network.input_dropout,
            "paper": network.paper,
        },
        "scaler": {"gain": scaler.gain, "sparse": scaler.sparse},
        "decoder": _UNUSED_CHOICES | decoder.choices,
        "lists_unknown": decoder.labels.known.lists_unknown,
    }
    tensors = {f"network.{name}": x for name, x in network.state_dict().items()}
    tensors |= {f"scaler.{name}": torch.tensor(getattr(scaler, name)) for name in _COLUMNS}
    tensors |= _flatten_matrix("labels", decoder.labels.positives)
    tensors |= _flatten_matrix("listed", decoder.labels.known.listed)
    if decoder.linear is not None:
        tensors |= _flatten_matrix("linear", decoder.linear.weights)
        tensors["linear.biases"] = torch.from_numpy(decoder.linear.biases)
    optional = {"scaler.kept": scaler.kept, "weights": decoder.weights}
    tensors |= {name: torch.tensor(x) for name, x in optional.items() if x is not None}
    return description, tensors | {"points": decoder.points}


def rebuild(description: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Scaler, Decoder]:
    with torch.device("meta"):  # no memory and no random numbers, whatever sizes the JSON claims
        network = DCSPENetwork(**description["network"])
    weights = {name: tensors[f"network.{name}"] for name in network.state_dict()}
    network.load_state_dict(weights, assign=True)
    points = tensors["points"]
    n_features, n_labels = (description["network"][x] for x in ("n_features", "n_labels"))
    labels = _rebuild_matrix("labels", tensors, (len(points), n_labels))
    if "lists_unknown" in description:
        listed = _rebuild_matrix("listed", tensors, labels.shape)
        labels = LabelMatrix(labels, Known(listed, bool(description["lists_unknown"])))
    linear = None
    if "linear.biases" in tensors:
        slopes = _rebuild_matrix("linear", tensors, (n_features, n_labels))
        linear = LinearModel(slopes, tensors["linear.biases"].numpy().reshape(n_labels))
    columns: dict[str, Any] = {name: tensors[f"scaler.{name}"].numpy() for name in _COLUMNS}
    kept, row_weights = (
        tensors[name].numpy() if name in tensors else None for name in ("scaler.kept", "weights")
    )
    decoder = _decoder(network.eval(), points, labels, description["decoder"])
    return (
        Scaler(**columns, **description["scaler"], kept=kept),
        replace(decoder, weights=row_weights, linear=linear),
    )


def _flatten_matrix(name: str, matrix: sparse.csr_array) -> dict[str, Tensor]:
    return {f"{name}.{part}": torch.tensor(getattr(matrix, part)) for part in _CSR}


def _rebuild_matrix(
    name: str, tensors: dict[str, Tensor], shape: tuple[int, int]
) -> sparse.csr_array:
    matrix = sparse.csr_array(tuple(tensors[f"{name}.{part}"].numpy() for part in _CSR), shape)
    matrix.check_format(full_check=True)
    return matrix


def flatten_names(names: Sequence[str]) -> Any:
    if isinstance(names, Numbered):
        return {"first": names.numbers.start, "count": len(names)}
    return names


def rebuild_feature_names(stored: Any, scaler: Scaler) -> Sequence[str]:
    names = numbered(**stored) if isinstance(stored, dict) else stored
    if scaler.kept is None:
        return column_names("features", names, len(scaler.means))
    return column_names("features", names, max(len(names), int(scaler.kept.max()) + 1))


def migrate_pickled(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an estimator that any release pickled, as this one holds them.

    Pickles name `_decoding.Decoder`, `_network.DCSPENetwork`, `_network._Layer` and
    `_scaling.Scaler`, so those stay where they are. In 0.1, `Decoder` itself served both methods.
    """
    state = {"linear_share": None} | state
    if type(old := state.get("_decoder")) is not Decoder:
        return state
    decoder = _decoder(old.network, old.points, old.labels, vars(old))
    return state | {"_decoder": decoder}


def _decoder(
    network: DCSPENetwork, points: Tensor, labels: Any, stored: Mapping[str, Any]
) -> Decoder:
    """`labels` may be version 1's one matrix. A choice that it lacks has its default."""
    if not isinstance(labels, LabelMatrix):
        fractions = labels.copy()
        fractions.data = (labels.data != 1).astype(np.float32)
        unknown = Known.of(fractions, marks_unknown=True)
        labels = LabelMatrix(compressed(labels == 1), unknown)
    kind, choices = _METHOD_OF_FLAG[bool(network.paper)].decoder, dict(stored)
    names = [name for name in kind.choice_names() if name in choices or name in _UNUSED_CHOICES]
    return kind(network, points, labels, **{name: choices[name] for name in names})
