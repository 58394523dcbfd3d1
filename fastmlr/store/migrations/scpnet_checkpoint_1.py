"""SCPNet's checkpoint of fastmlr 0.1, whose whole default recipe was another."""

from typing import Any

from fastmlr.store.migrations import scpnet_1


def upgrade(description: dict[str, Any], tensors: dict[str, Any]) -> None:
    # Its bank of pseudo-labels holds the observed positives that the teacher was sure of.
    run = description["run"] = scpnet_1.ADDED | {"count_observed": False} | description["run"]
    description["former_defaults"] = [name for name in run if name != "the data's fingerprint"]
