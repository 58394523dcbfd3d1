"""SCPNet's pickles of fastmlr 0.1 and 0.2, which held the model's private objects themselves."""

from typing import Any

from torch import nn

from fastmlr.store.migrations import scpnet_1


class RetiredModule(nn.Module):
    """Stands for an old image tower, of which only the description and the weights are wanted."""


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    version = 2 if "_chosen" in state else 1
    given = (scpnet_1.ADDED if version == 1 else {}) | vars(state["_settings"])
    public = {name: x for name, x in state.items() if not name.startswith("_")}
    stored = None
    if state["_fitted"] is not None:
        tagger, prior = state["_fitted"]
        description = {
            "class_names": state["class_names"],
            "image_tower": tagger.tower.description,
            "settings": given | ({} if isinstance(given["prior"], str) else {"prior": "matrix"}),
            "history": state["history_"],
            "metrics": state["metrics_"],
        }
        graph = {"prior.indices": prior.indices, "prior.values": prior.values}
        stored = description, tagger.state_dict() | graph
    return public | {"_given": given, "_preset": None, "format_version": version, "stored": stored}
