"""Where one route overtakes another: every figure by which `auto` chooses between routes.

`fastmlr bench OP --routes --shape ...` times each route by itself, which is how these are found.
"""

# (op, back end): {what is compared: the figure}
CROSSOVERS: dict[tuple[str, str], dict[str, float]] = {
    ("linear_loss", "cpu"): {"most non-zero share of a tile to skip the rest": 0.15},
    ("topk_prior", "triton"): {
        "most labels in one launch": 320,  # beyond these, packed rows repay two more launches
    },
}
