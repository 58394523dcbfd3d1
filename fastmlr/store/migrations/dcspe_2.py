"""DCSPE's format 2 had no schema and no encoder. It scaled texts' features as it did a table's."""

from typing import Any


def upgrade(description: dict[str, Any], tensors: dict[str, Any]) -> None:
    features, text_fields = description.pop("feature_names"), description.pop("text_fields")
    scaler, named = description.pop("scaler"), description.pop("named_columns")
    arrays = {key[7:]: tensors.pop(key) for key in list(tensors) if key.startswith("scaler.")}
    schema = {name: description.pop(name) for name in ("label_names", "classes")}
    if text_fields:
        schema |= {"kind": "text", "text_field": text_fields[0], "label_field": text_fields[1]}
        description["encoder"] = {"name": "listed words", "terms": features}
        arrays = {"idf": tensors.pop("idf").float(), "kept": arrays.get("kept")}
    else:
        schema |= {"kind": "table", "feature_names": features, "named_features": named}
        description["encoder"] = {"name": "table", **scaler}
    description |= {"schema": schema, "descriptions": {}, "ids": None}
    tensors |= {f"encoder.{name}": x for name, x in arrays.items() if x is not None}
    if "weights" in tensors:
        tensors["decoder.weights"] = tensors.pop("weights")
    description["arguments"] = {"encoder": None} | description["arguments"]
    network = description["network"]
    if network["paper"]:
        description["decoder"] = {}  # it held the other method's keys, unused
    kept = ("hidden_layers", "dropout", "input_dropout", "paper")  # the tensors tell the sizes
    description["network"] = {name: network[name] for name in kept}
