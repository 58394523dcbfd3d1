"""The training loss, and the bank of pseudo-labels that sets its thresholds."""

import torch
from torch import Tensor, nn

import fastmlr.nn
from fastmlr._graph import LabelGraph
from fastmlr.data import ImageSet
from fastmlr.nn._teacher_losses import confident_labels
from fastmlr.scpnet._settings import Settings

TERMS = ("classification", "consistency", "distillation")
_HIGHEST_THRESHOLD = 0.95
_CLASSIFICATION = {
    "splc": fastmlr.nn.SPLCLoss,
    "asl": fastmlr.nn.AsymmetricLoss,
    "hill": fastmlr.nn.HillLoss,
    "lsan": fastmlr.nn.LSANLoss,
    "bce": fastmlr.nn.PartialBCELoss,
}


class PseudoLabelBank(nn.Module):
    """Each image's latest pseudo-labels. A class that has few gets a low threshold."""

    labels: Tensor  # [images + 1, κ]; `classes` marks an empty place, and the last row is padding's
    counts: Tensor  # [classes + 1]; the last counts the empty places

    def __init__(self, images: int, classes: int, kappa: int) -> None:
        super().__init__()
        self.register_buffer("labels", torch.full((images + 1, kappa), classes))
        self.register_buffer("counts", torch.tensor([0] * classes + [images * kappa]))

    def thresholds(self) -> Tensor:
        classes = len(self.counts) - 1
        beta = (self.counts[:classes] / self.counts.max()).clamp(min=1 / classes)
        return _HIGHEST_THRESHOLD * beta / (2 - beta)

    def entries(self, chosen: Tensor) -> Tensor:
        """Rows for the bank, from a mask [batch, classes] with at most κ set in each row."""
        present, labels = chosen.float().topk(self.labels.shape[1])
        return labels.masked_fill(present == 0, chosen.shape[1])

    def update(self, rows: Tensor, entries: Tensor) -> None:
        ones = torch.ones_like(entries).flatten()
        self.counts.index_add_(0, self.labels[rows].flatten(), -ones)
        self.counts.index_add_(0, entries.flatten(), ones)
        self.labels.index_copy_(0, rows, entries)


class Objective(nn.Module):
    """A row number of `len(photos)` is padding: it adds no loss and no pseudo-label."""

    positive: Tensor
    known: Tensor

    def __init__(self, photos: ImageSet, prior: LabelGraph, settings: Settings) -> None:
        super().__init__()
        assert settings.kappa is not None
        self.settings = settings
        self.has_teacher = bool(settings.lambda_cst or settings.lambda_dstl)
        self.register_buffer("positive", torch.tensor(photos.Y), persistent=False)
        self.register_buffer("known", torch.tensor(photos.known), persistent=False)
        # With no negative to learn from, a loss that skips unknown labels would say yes to all.
        self.assume_negative = settings.loss in ("asl", "bce") and (photos.known == photos.Y).all()
        self.classification = _CLASSIFICATION[settings.loss](reduction="none")
        self.consistency = fastmlr.nn.ConsistencyLoss(settings.kappa, reduction="none")
        self.distillation = fastmlr.nn.DistillationLoss(
            prior.softmax(settings.tau), reduction="none"
        )
        self.bank = PseudoLabelBank(len(photos), len(photos.class_names), settings.kappa)

    def forward(
        self, logits: tuple[Tensor, ...], rows: Tensor, epoch: int
    ) -> tuple[Tensor, Tensor]:
        """The weighted `TERMS`, each summed over images and classes, and the bank's new entries."""
        real = (rows < len(self.positive))[:, None]
        images = rows.clamp(max=len(self.positive) - 1)
        positive, known = self.positive[images], self.known[images]
        options = {"relabel": epoch > 0} if self.settings.loss == "splc" else {}
        classification = self.classification(
            logits[0], positive, None if self.assume_negative else known, **options
        )
        if not self.has_teacher:
            total, nothing = (classification * real).sum(), classification.new_zeros(())
            return torch.stack([total, nothing, nothing]), self.bank.labels[rows]

        student, teacher, thresholds = logits[1], logits[2].sigmoid(), self.bank.thresholds()
        confident = confident_labels(teacher, thresholds, self.consistency.kappa)
        consistency = self.consistency(student, teacher, thresholds, positive, known)
        distillation = self.distillation(student, teacher) * confident.any(1, keepdim=True)
        terms = [
            classification,
            self.settings.lambda_cst * consistency,
            self.settings.lambda_dstl * distillation,
        ]
        pseudo_labels = confident & real & (positive | ~known)
        return (torch.stack(terms) * real).sum((1, 2)), self.bank.entries(pseudo_labels)
