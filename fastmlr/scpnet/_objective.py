"""The training losses, and the state that they carry from step to step."""

import torch
from torch import Tensor, nn

import fastmlr.nn
from fastmlr import LabelGraph
from fastmlr.data import ImageSet
from fastmlr.nn._teacher_losses import confident_labels
from fastmlr.scpnet._settings import Settings
from fastmlr.scpnet._views import STRONG, WEAK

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
    """The classification loss on one view of each image, with no state.

    A row number of `len(photos)` is padding: it adds no loss and leaves nothing to remember.
    """

    views: tuple[int, ...] = (WEAK,)  # the kinds whose logits it takes
    positive: Tensor
    known: Tensor

    def __init__(self, photos: ImageSet, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("positive", torch.tensor(photos.Y), persistent=False)
        self.register_buffer("known", torch.tensor(photos.known), persistent=False)
        # With no negative to learn from, a loss that skips unknown labels would say yes to all.
        self.assume_negative = settings.loss in ("asl", "bce") and (photos.known == photos.Y).all()
        self.classification = _CLASSIFICATION[settings.loss](reduction="none")

    def forward(
        self, logits: tuple[Tensor, ...], rows: Tensor, epoch: int
    ) -> tuple[Tensor, Tensor]:
        """The weighted `TERMS`, each summed over images and classes, and notes for `remember`."""
        real, positive, known = self._labels(rows)
        total = (self._classify(logits[0], positive, known, epoch) * real).sum()
        nothing = total.new_zeros(())
        return torch.stack([total, nothing, nothing]), rows.new_empty(len(rows), 0)

    def remember(self, rows: Tensor, notes: Tensor) -> None:
        """After each update, gets the rows of all processes and their notes, int64 [rows, any]."""

    def changing_state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold, on its own memory, by the names that it has there."""
        return {}

    def _labels(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which rows are not padding, [rows, 1], and their positive and known labels."""
        images = rows.clamp(max=len(self.positive) - 1)
        return (rows < len(self.positive))[:, None], self.positive[images], self.known[images]

    def _classify(self, logits: Tensor, positive: Tensor, known: Tensor, epoch: int) -> Tensor:
        options = {"relabel": epoch > 0} if self.settings.loss == "splc" else {}
        mask = None if self.assume_negative else known
        return self.classification(logits, positive, mask, **options)


class ObjectiveWithTeacher(Objective):
    """Adds consistency and distillation: a second weak view teaches the strong one."""

    views = (WEAK, STRONG, WEAK)

    def __init__(self, photos: ImageSet, settings: Settings, prior: LabelGraph) -> None:
        super().__init__(photos, settings)
        assert settings.kappa is not None
        self.consistency = fastmlr.nn.ConsistencyLoss(settings.kappa, reduction="none")
        self.distillation = fastmlr.nn.DistillationLoss(
            prior.softmax(settings.tau), reduction="none"
        )
        self.bank = PseudoLabelBank(len(photos), len(photos.class_names), settings.kappa)

    def forward(
        self, logits: tuple[Tensor, ...], rows: Tensor, epoch: int
    ) -> tuple[Tensor, Tensor]:
        """The notes are the bank's new entries."""
        real, positive, known = self._labels(rows)
        classification = self._classify(logits[0], positive, known, epoch)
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

    def remember(self, rows: Tensor, notes: Tensor) -> None:
        self.bank.update(rows, notes)

    def changing_state(self) -> dict[str, Tensor]:
        return {f"bank/{name}": x for name, x in self.bank.state_dict().items()}
