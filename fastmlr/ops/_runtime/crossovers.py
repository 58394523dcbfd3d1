"""Where one route overtakes another: every figure by which `auto` chooses between routes.

`fastmlr bench OP --routes --shape ...` times each route by itself, which is how these are found.
"""

# (op, back end): {what is compared: the figure}
CROSSOVERS: dict[tuple[str, str], dict[str, float]] = {
    ("linear_loss", "cpu"): {"most non-zero share of a tile to skip the rest": 0.15},
    # These two serve linear_topk as well.
    ("nearest", "cpu"): {
        "rows for each result, to screen": 2,
        "rows for each result, for int8": 100,
        "width, for int8": 32,
        "queries, for int8 without a Codebook": 24,
    },
    ("nearest", "triton"): {
        "most queries, to read rows in place": 32,  # beyond these, a tile of 128 is fuller
        "most queries, to merge one in each program": 256,
    },
    ("topk_prior", "triton"): {
        "most labels in one launch": 320,  # beyond these, packed rows repay two more launches
    },
}
