"""Where one route overtakes another: every figure by which `auto` chooses between routes.

`fastmlr bench OP --routes --shape ...` times each route by itself, which is how these are found.
Those for pairs were found with AVX-512 BF16. Those for AMX are reasoned, and have not been
measured. It is taken to be eight times as fast as our dense product, which is half its peak. A
graph's share is float32's over that speed. A least width repays the extra passes over stored
logits, of about 100 multiply-adds each. Below the fewest multiply-adds, the extra torch calls of
the vendor's bfloat16 product cost what is saved.
Those for a GPU are reasoned from counts of work, and give way to measured ones: see
`gpu_settings.py`.
"""

import math

# (op, back end): {what is compared: the figure}
CROSSOVERS: dict[tuple[str, str], dict[str, float]] = {
    ("best_region", "cpu"): {
        "fewest multiply-adds for pairs": 2**20,
        "fewest rows for pairs": 8,
        "least width for pairs": 32,
    },
    # The vendor has larger tiles and newer instructions. Up to here, its route would spend longer
    # on its launches.
    ("dcca_penalty", "cuda"): {"most multiply-adds for our own product": 2**30},
    ("linear_loss", "cpu"): {
        "most non-zero share of a tile to skip the rest": 0.15,
        # The vendor wins where packing a block of rows is not repaid, or spills the cache.
        "most labels, for the vendor's products": 128,
        "fewest hidden values with that few labels": 100_000,
        "least width with any labels": 1024,
        "most rows, to go direct": 3,
        "least width, to go direct": 128,  # with up to 8 labels
        "fewest multiply-adds for pairs": 2**22,
        "fewest rows for pairs": 8,
        "least width for pairs": 32,
        "most labels, for the vendor's product over pairs": 512,
        "fewest multiply-adds for the vendor's bfloat16": 2**23,
        "least width for AMX": 32,
    },
    # These two serve linear_topk as well.
    ("nearest", "cpu"): {
        "rows, to screen": 200,
        "rows for each result, to screen": 20,
        "most queries, to go direct": 12,
        "width for each query, to score directly": 18,
        "width, for int8": 16,
        "queries, to round a tensor to int8": 32,
        "rows for each result, to round a tensor to int8": 100,
    },
    ("nearest", "triton"): {
        "most queries, to read rows in place": 32,  # beyond these, a tile of 128 is fuller
        # Ours is three float16 products, and the vendor's one in float64.
        "most multiply-adds for our own product": math.inf,
    },
    # A share is a graph's edges over n². `sasc` takes the same routes.
    ("propagate", "cpu"): {
        "dense share": 0.33,  # of a frozen graph
        "dense share at one or two columns": 0.25,
        "dense share at one or two columns, within the L2 cache": 0.15,
        "most labels within the L2 cache": 400,
        "dense share within the L1 cache": 0.7,  # where the gather is twice as fast
        "most labels within the L1 cache": 128,
        "edges a row that transposing costs": 8,  # sasc's gather pays this, and its product not
        "share to repay a matrix": 0.5,  # which a graph that is not frozen builds at each call
        "fewest columns to repay a matrix": 128,
        "fewest columns for vectors along them": 12,  # the product's vectors otherwise hold labels
        "most labels for sasc without transposing": 256,
        "dense share for pairs": 0.28,
        "fewest columns for pairs": 32,
        "fewest labels for sasc in pairs": 128,  # fewer do not repay transposing
        "fewest multiply-adds for pairs": 2**22,
        "fewest multiply-adds for AMX": 2**23,
        "fewest columns for AMX": 16,
        "dense share for AMX": 0.04,
    },
    ("propagate", "triton"): {
        "most labels that are always dense": 128,  # one launch a pass, however the edges lie
        "dense share": 0.1,
        "most multiply-adds for our own product": 2**28,  # its small tiles only save a launch
    },
    # As for nearest.
    ("smacof_stress", "cuda"): {"most multiply-adds for our own product": math.inf},
    ("topk_prior", "triton"): {
        "most labels, to slice the depth": 512,  # beyond these, packed rows repay one more launch
        "most multiply-adds for our own product": math.inf,  # as for nearest
    },
}
