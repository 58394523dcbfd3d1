"""Which loss an entry takes, as plain numbers that can cross into a kernel."""

from typing import NamedTuple

# In the order of `LossRule::Kind` in csrc/cpu/ops/label_loss/plan.h.
BCE, LSAN, ASL, SQUARED_HINGE, HILL, SPLC = range(6)
REDUCTIONS = ("none", "sum", "mean")  # likewise `Reduction`


class Rule(NamedTuple):
    """An entry with the target t in [0, 1] costs t·ℓ⁺(x) + (1 − t)·ℓ⁻(x). With p = σ(x):

    kind           ℓ⁺                                  ℓ⁻                          if unknown
    BCE            −log p                              −log(1 − p)                 0
    LSAN           the same                            the same                    t = 0
    ASL            −(1 − p)^γ log p                    −c^γ⁻ log(1 − c)            0
    SQUARED_HINGE  max(0, 1 − x)²                      max(0, 1 + x)²              0
    HILL           focal(x − margin)                   (hill_weight − p)·p²        t = 0
    SPLC           the same                            focal(−x)                   t = 0

    Here c = max(p − clip, 0), and focal(x) = −(1 − p)^γ log p. ASL's powers count as constants. For
    SPLC, an unknown entry with p above `threshold` has ℓ⁻ = focal(x). Smoothing first moves t to
    smoothing + (1 − 2·smoothing)·t.
    """

    kind: int
    smoothing: float = 0.0
    margin: float = 1.0
    gamma: float = 2.0
    negative_gamma: float = 2.0
    clip: float = 0.05
    threshold: float = 0.6
    hill_weight: float = 1.5

    @property
    def ignores_unknown(self) -> bool:
        return self.kind in (BCE, ASL, SQUARED_HINGE)


# Each with the defaults of its module in `fastmlr.nn`.
NAMED = {
    "bce": Rule(BCE),
    "asl": Rule(ASL, gamma=1.0),
    "squared_hinge": Rule(SQUARED_HINGE),
    "hill": Rule(HILL),
    "splc": Rule(SPLC),
}


def find_rule(loss: object) -> Rule:
    """From a name, or from a loss of `fastmlr.nn`."""
    if isinstance(loss, Rule):
        return loss
    if isinstance(loss, str) and loss in NAMED:
        return NAMED[loss]
    # A subclass with its own `forward` computes something that no kernel knows.
    if hasattr(loss, "_rule") and type(loss).forward.__module__.startswith("fastmlr."):  # type: ignore[attr-defined]
        rule: Rule = loss._rule()
        return rule
    names = ", ".join(map(repr, NAMED))
    error, came = (
        (ValueError, repr(loss)) if isinstance(loss, str) else (TypeError, type(loss).__name__)
    )
    raise error(f"loss must be one of {names}, or a label loss of fastmlr.nn, got {came}")
