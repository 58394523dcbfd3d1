"""A DCSPE that 0.1 or 0.2 pickled held its private parts themselves. This gives what it saved."""

from typing import Any

import torch

_CHOICES = "n_voters vote_share threshold linear_share margin_slope margin_offset".split()  # noqa: SIM905


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    state = {"linear_share": None, "encoder": None} | state
    state.pop("_sklearn_version", None)
    if "_decoder" not in state:
        return state | {"format_version": 2, "stored": None}
    decoder, scaler = vars(state.pop("_decoder")), vars(state.pop("_scaler"))
    network, labels, linear = decoder["network"], decoder["labels"], decoder.get("linear")
    features, classes = state.pop("feature_names_"), state.pop("classes_")
    if numbers := getattr(features, "numbers", None):
        features = {"first": numbers.start, "count": len(numbers)}
    description = {
        "arguments": {},  # they stay attributes
        "network": vars(network) | {"hidden_layers": len(network.hidden)},
        "scaler": {name: scaler.pop(name) for name in ("gain", "sparse")},
        "decoder": {name: decoder[name] for name in _CHOICES if name in decoder},
        "feature_names": features,
        "label_names": state.pop("label_names_"),
        "named_columns": state.pop("feature_names_in_", None) is not None,
        "classes": classes.tolist() if state.pop("_one_class_per_row") else None,
        "dtype": state.pop("_dtype").str,
        "lam": state["lam_"],
        "lam_scores": list(state["lam_scores_"].items()),
        "history": state["history_"],
        "text_fields": state.pop("text_fields_", None),
    }
    del state["n_features_in_"]
    arrays = {f"scaler.{name}": x for name, x in scaler.items()}
    arrays["weights"] = decoder.get("weights")
    if vectoriser := state.pop("_vectoriser", None):
        arrays["idf"] = vectoriser.idf_
    version, matrices = 1, {"labels": labels}
    if hasattr(labels, "known"):
        version, matrices = 2, {"labels": labels.positives, "listed": labels.known.listed}
        description["lists_unknown"] = labels.known.lists_unknown
    if linear is not None:
        matrices["linear"], arrays["linear.biases"] = linear.weights, linear.biases
    for name, matrix in matrices.items():
        arrays |= {f"{name}.{x}": getattr(matrix, x) for x in ("data", "indices", "indptr")}
    tensors = {name: torch.tensor(x) for name, x in arrays.items() if x is not None}
    tensors |= network.state_dict(prefix="network.") | {"points": decoder["points"]}
    return state | {"format_version": version, "stored": (description, tensors)}
