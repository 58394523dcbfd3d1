"""What the tests of both trainers expect."""

# The keys of `train`'s metrics.json and of `evaluate --json`.
FIGURES = [
    "micro_f1", "macro_f1", "precision_at_1", "precision_at_3", "precision_at_5", "one_error",
    "ranking_loss", "map", "micro_precision", "micro_recall", "macro_precision", "macro_recall",
]  # fmt: skip
