"""A fitted estimator's parts as JSON and tensors, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from fastmlr.data._tabular.numbered import Numbered, column_names, numbered
from fastmlr.dcspe._decoding import Decoder
from fastmlr.dcspe._methods import METHODS
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._scaling import Scaler

# Version 2 added what a model may lack: `scaler.kept`, `weights`, features named by a range, and
# for texts `idf` and `text_fields`.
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
    }
    tensors = {f"network.{name}": x for name, x in network.state_dict().items()}
    tensors |= {f"scaler.{name}": torch.tensor(getattr(scaler, name)) for name in _COLUMNS}
    tensors |= {f"labels.{name}": torch.tensor(getattr(decoder.labels, name)) for name in _CSR}
    optional = {"scaler.kept": scaler.kept, "weights": decoder.weights}
    tensors |= {name: torch.tensor(x) for name, x in optional.items() if x is not None}
    return description, tensors | {"points": decoder.points}


def rebuild(description: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Scaler, Decoder]:
    with torch.device("meta"):  # no memory and no random numbers, whatever sizes the JSON claims
        network = DCSPENetwork(**description["network"])
    weights = {name: tensors[f"network.{name}"] for name in network.state_dict()}
    network.load_state_dict(weights, assign=True)
    points = tensors["points"]
    labels = sparse.csr_array(
        tuple(tensors[f"labels.{name}"].numpy() for name in _CSR),
        (len(points), description["network"]["n_labels"]),
    )
    labels.check_format(full_check=True)
    columns: dict[str, Any] = {name: tensors[f"scaler.{name}"].numpy() for name in _COLUMNS}
    kept, row_weights = (
        tensors[name].numpy() if name in tensors else None for name in ("scaler.kept", "weights")
    )
    decoder = _decoder(network.eval(), points, labels, description["decoder"])
    return (
        Scaler(**columns, **description["scaler"], kept=kept),
        replace(decoder, weights=row_weights),
    )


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
    if type(old := state.get("_decoder")) is not Decoder:
        return state
    return state | {"_decoder": _decoder(old.network, old.points, old.labels, vars(old))}


def _decoder(
    network: DCSPENetwork, points: Tensor, labels: sparse.csr_array, stored: Mapping[str, Any]
) -> Decoder:
    kind, choices = _METHOD_OF_FLAG[bool(network.paper)].decoder, dict(stored)
    return kind(network, points, labels, **{name: choices[name] for name in kind.choice_names()})
