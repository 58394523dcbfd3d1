"""A fitted estimator's parts as JSON and tensors, and back."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.dcspe._decoding import Decoder
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._scaling import Scaler

KIND, FORMAT_VERSION = "dcspe", 1
_COLUMNS = ("means", "offsets", "scales")
_CSR = ("data", "indices", "indptr")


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
        "decoder": {x: getattr(decoder, x) for x in ("n_voters", "vote_share", "threshold")},
    }
    tensors = {f"network.{name}": x for name, x in network.state_dict().items()}
    tensors |= {f"scaler.{name}": torch.tensor(getattr(scaler, name)) for name in _COLUMNS}
    tensors |= {f"labels.{name}": torch.tensor(getattr(decoder.labels, name)) for name in _CSR}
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
    return (
        Scaler(**columns, **description["scaler"]),
        Decoder(network.eval(), points, labels, **description["decoder"]),
    )


def plain(value: Any) -> Any:
    """An argument or a fitted attribute as JSON takes it."""
    if isinstance(value, (list, tuple, np.ndarray)):
        return [plain(x) for x in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.random.RandomState) or value != value:
        return None
    return str(value) if isinstance(value, torch.device) else value
