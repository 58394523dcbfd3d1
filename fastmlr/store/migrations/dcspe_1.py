"""DCSPE's format 1 kept each unknown entry among the labels, as a fraction."""

from typing import Any

import torch


def upgrade(description: dict[str, Any], tensors: dict[str, Any]) -> None:
    values, columns, offsets = (tensors[f"labels.{x}"] for x in ("data", "indices", "indptr"))
    for name, kept in ("labels", values == 1), ("listed", (values != 1) & (values != 0)):
        kept_before = torch.cat([torch.zeros(1, dtype=torch.int64), kept.cumsum(0)])
        tensors[f"{name}.data"] = values[kept].float() if name == "labels" else kept[kept]
        tensors[f"{name}.indices"] = columns[kept]
        tensors[f"{name}.indptr"] = kept_before[offsets.long()].to(offsets.dtype)
    description |= {"lists_unknown": True, "text_fields": None}
    description["arguments"] = {"linear_share": None} | description["arguments"]
