"""The base of every model: its answers, its figures, and how it is stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastmlr import store
from fastmlr._core import checks
from fastmlr.data import Dataset, Schema, as_dataset
from fastmlr.labels import find_names
from fastmlr.models import evaluation
from fastmlr.models.curves import History, Panel
from fastmlr.models.evaluation import Scorer
from fastmlr.store import migrations

if TYPE_CHECKING:
    from fastmlr.models.run import Run

Stored = tuple[dict[str, Any], dict[str, Tensor]]  # what goes in the JSON, and in the tensor file

_BLOCK = 2**24  # scores that are held at a time


class Answer(NamedTuple):
    """What a model says of one input.

    Attributes:
        id: the row's id, the photo's path, or else the row's number from 1.
        labels: names with their scores, best first.

    Example:
        >>> from fastmlr.models import Answer
        >>> list(Answer("7", {"oil": 0.9}).labels)
        ['oil']
    """

    id: str
    labels: dict[str, float]


class Suggestion(NamedTuple):
    """A label that a row probably lacks.

    Attributes:
        id: as for an `Answer`.
        label: its name.
        score: between 0 and 1.

    Example:
        >>> from fastmlr.models import Suggestion
        >>> Suggestion("7", "oil", 0.9).label
        'oil'
    """

    id: str
    label: str
    score: float


class Explanation(NamedTuple):
    """Why a text scores as it does for a label.

    Attributes:
        words: (word, weight) pairs, best first. A weight is what the label's logit loses when
            that word is taken out.
        rows: the ids of the nearest training rows that have the label, nearest first.

    Example:
        >>> from fastmlr.models import Explanation
        >>> Explanation([("crude", 2.5)], ["7"]).words[0][0]
        'crude'
    """

    words: list[tuple[str, float]]
    rows: list[str]


class Model(ABC):
    """What every model can do once it is trained. A subclass says how it scores and what it stores.

    Attributes:
        schema_: what its inputs and labels are called, by which later data is read.
        history_: a record of each epoch.
        thresholds_: the score that each label needs since `calibrate`, [labels]; or None.

    Example:
        >>> import fastmlr
        >>> texts = ["Oil prices rise", "Wheat and oil", "A poor wheat crop"]
        >>> model = fastmlr.DCSPE(8, random_state=0).fit(texts, ["oil", "grain;oil", "grain"])
        >>> [(id, list(labels)) for id, labels in model.answers(["The crop"], top=1)]
        [('1', ['grain'])]
        >>> model.suggest(texts, [["oil"], ["oil"], ["grain"]], top=1)[0][:2]
        ('2', 'grain')
    """

    _KIND: ClassVar[str]  # its key in `KINDS`
    _FORMAT_VERSION: ClassVar[int]
    _REBUILT: ClassVar[Collection[str]]  # attributes that `_restore` sets, which pickles leave out

    schema_: Schema
    history_: History
    thresholds_: np.ndarray | None = None

    def answers(
        self,
        inputs: Any,
        *,
        top: int | None = None,
        threshold: float | None = None,
        block: Iterable[str] = (),
        progress: bool = False,
    ) -> Iterator[Answer]:
        """Names each input's labels, as `fastmlr predict` does, in bounded memory.

        An input that cannot be read, such as a broken photo, is an error after the others' answers.

        Args:
            inputs: a `Dataset`, or whatever `predict` takes.
            top: give at most this many labels; without a `threshold`, whatever their scores.
            threshold: the score that a label needs, in place of the model's own.
            block: the names of labels to leave out.
            progress: show progress on standard error.

        Returns:
            An iterator with an `Answer` for each input, in their order.
        """
        top = top if top is None else checks.integer("top", top, 1)
        data, unreadable = self._readable(self._dataset(inputs, labelled=False))
        names = self.schema_.label_names
        allowed = np.ones(len(names), bool)
        allowed[[self._column(x) for x in ([block] if isinstance(block, str) else block)]] = False
        for rows, part, predicted in self._blocks(data, progress):
            for row_id, scores, chosen in zip(data.ids[rows], part, predicted, strict=True):
                if threshold is not None:
                    chosen = scores >= threshold
                labels = np.flatnonzero(allowed if top and threshold is None else allowed & chosen)
                labels = labels[highest(scores[labels], top)]
                yield Answer(str(row_id), {names[x]: float(scores[x]) for x in labels})
        if unreadable:
            raise ValueError(unreadable)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        known: Any = None,
        per_class: bool = False,
        progress: bool = False,
    ) -> dict[str, Any]:
        """Gives the figures of `fastmlr evaluate`, over the known labels, in bounded memory.

        Labels are matched by name, and a true label that the model lacks counts as missed. Data
        with no known negative is taken to list every positive.

        Args:
            X, y, known: labelled rows, as for `fit`.
            per_class: add the key "per_class", with each label's ap, precision, recall, f1,
                support, counts of errors, and the ids of its worst rows of either kind.
            progress: show progress on standard error.

        Returns:
            `metrics.summary`, with the micro and macro precision and recall.
        """
        data = self._dataset(X, y, known)
        truth = evaluation.Truth.of(data.labels, self.schema_.label_names)
        return truth.figures(self._scorer(data, progress), per_class, data.ids)

    def calibrate(
        self,
        X: Any,
        y: Any = None,
        *,
        precision: float | None = None,
        recall: float | None = None,
        known: Any = None,
        progress: bool = False,
    ) -> Self:
        """Sets `thresholds_`, which later decisions use and `save` keeps. Scores do not change.

        A label with 10 or more positives here gets a threshold of its own. With neither
        `precision` nor `recall`, it aims at the best Micro-F1.

        Args:
            X, y, known: labelled rows that training did not see, as for `fit`.
            precision: the share of predicted labels that must be right, over all labels.
            recall: in its place, the share of true labels that must be found.
            progress: show progress on standard error.

        Returns:
            This model. If no threshold reaches the aim, that is an error and nothing changes.
        """
        from fastmlr.models.operating_point import thresholds_for

        if precision is not None and recall is not None:
            raise ValueError("choose one of precision and recall, as each decides the other")
        for name, aim in ("precision", precision), ("recall", recall):
            if aim is not None and not 0 < checks.number(name, aim) <= 1:
                raise ValueError(f"{name} must be above 0 and at most 1, got {aim}")
        data = self._dataset(X, y, known)
        if self.schema_.classes is not None:
            raise ValueError("calibrate needs a model of label sets, not one class per row")
        truth = evaluation.Truth.of(data.labels, self.schema_.label_names)
        self._use_thresholds(thresholds_for(self._blocks(data, progress), truth, precision, recall))
        return self

    def explain(self, text: str, label: str, *, top: int = 5) -> Explanation:
        """Says why a text scores as it does for a label.

        Args:
            text: one text.
            label: its name.
            top: the most words, and the most rows, to give.

        Returns:
            An `Explanation`.
        """
        raise ValueError(f"explain needs a model of texts, got one of {self.schema_.kind}")

    def suggest(
        self, X: Any, y: Any = None, *, known: Any = None, top: int = 20, progress: bool = False
    ) -> list[Suggestion]:
        """Finds the labels that some rows most likely lack, as `fastmlr suggest` does.

        They are among the unknown labels or, if none is unknown, among all but the positives.

        Args:
            X, y, known: partly labelled rows, as for `fit`.
            top: how many to give, over all rows.
            progress: show progress on standard error.

        Returns:
            `Suggestion`s, best first.
        """
        top, names = checks.integer("top", top, 1), self.schema_.label_names
        if (data := self._dataset(X, y, known)).labels is None:
            raise ValueError("suggest needs the labels that the rows already have, got none")
        labels = data.labels.aligned(names)[:, : len(names)]
        best: list[Suggestion] = []
        for rows, scores, _ in self._blocks(data, progress):
            given = labels.positives[rows] if labels.known.all() else labels.known[rows]
            candidates = np.flatnonzero(given.toarray() == 0)
            places = candidates[highest(scores.ravel()[candidates], top)]
            best += [
                Suggestion(str(data.ids[rows.start + row]), names[label], float(scores[row, label]))
                for row, label in zip(*np.unravel_index(places, scores.shape), strict=True)
            ]
            best = sorted(best, key=lambda suggestion: -suggestion.score)[:top]
        return best

    @abstractmethod
    def neighbours(self, label: str, k: int, /) -> dict[str, float]:
        """Finds the labels that the model holds to be nearest to one.

        Args:
            label: its name.
            k: the most neighbours to give.

        Returns:
            Their names, nearest first, each with a distance or a weight.
        """

    def save(self, path: store.PathLike, *, overwrite: bool = True) -> None:
        """Writes model.json and a safetensors file. If that fails, a model that was there stays.

        Args:
            path: a folder, which is made if need be.
            overwrite: replace a model that is there, and keep its permissions. Else refuse.
        """
        description, tensors = self._stored()
        if self.thresholds_ is not None:
            tensors["thresholds"] = torch.tensor(self.thresholds_)
        store.save(
            path, self._KIND, self._FORMAT_VERSION, description, tensors, overwrite=overwrite
        )

    def export(self, path: store.PathLike) -> None:
        """Writes an image tagger as one ONNX file. For any other model it raises a `ValueError`.

        The graph takes uint8 "pixels" [batch, size, size, 3], and gives `predict_proba` as
        "scores". Its metadata has "class_names", "thresholds" and "preprocessing", each as JSON.

        Args:
            path: a file that ends in .onnx. One that is there is replaced once the new is whole.
        """
        self._export(Path(path))

    def _export(self, path: Path) -> None:
        inputs = "texts" if self.schema_.kind == "text" else "tables"
        raise ValueError(f"only a model of images can be exported to ONNX, got one of {inputs}")

    @classmethod
    def load(cls, path: store.PathLike, *, device: str | torch.device = "cpu") -> Self:
        """Opens a model that any release saved. It runs no code from the folder.

        Args:
            path: a folder that `save` or `fastmlr train` wrote.
            device: where to predict.

        Returns:
            The trained model.
        """
        checks.device("device", device)
        description, tensors = store.load(path, cls._KIND, cls._FORMAT_VERSION)
        try:
            migrations.upgrade(cls._KIND, description, tensors, cls._FORMAT_VERSION)
            model = cls._untrained(description, device)
            thresholds = tensors.pop("thresholds", None)
            model._restore(description, tensors)
            shape = len(model.schema_.label_names)
            model.thresholds_ = None if thresholds is None else thresholds.numpy().reshape(shape)
        except (
            ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError,
            ValueError,
        ) as error:  # fmt: skip
            raise ValueError(f"the model in {path} is damaged: {error!r:.300}") from error
        return model

    def __getstate__(self) -> dict[str, Any]:
        """What `save` writes, in place of private classes, so that the same migrations serve."""
        state = {name: x for name, x in vars(self).items() if name not in self._REBUILT}
        stored = self._stored() if self._is_trained() else None
        return state | {"format_version": self._FORMAT_VERSION, "stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, stored = migrations.upgrade_pickle(self._KIND, state, self._FORMAT_VERSION)
        vars(self).update(attributes)
        if stored is not None:
            self._restore(*stored)

    # How it scores

    @abstractmethod
    def _scorer(self, data: Dataset, progress: bool) -> Scorer: ...

    def _dataset(self, X: Any, y: Any = None, known: Any = None, labelled: Any = True) -> Dataset:
        return as_dataset(X, y, known=known, like=self.schema_, labelled=labelled)

    def _column(self, label: str) -> int:
        [column] = find_names([str(label)], self.schema_.label_names)
        if column is None:
            raise ValueError(f"label must be one of the model's label names, got {label!r}")
        return column

    def _use_thresholds(self, thresholds: np.ndarray) -> None:
        """The scorer must then decide by them, until the next fit."""
        self.thresholds_ = thresholds

    def _readable(self, data: Dataset) -> tuple[Dataset, str | None]:
        """The rows whose inputs can be read, and a message that names any others."""
        return data, None

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        """From the scorer's scores, which need only rank."""
        return scores

    def _blocks(
        self, data: Dataset, progress: bool
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows at a time, with their probabilities and their decisions."""
        scorer, step = self._scorer(data, progress), _BLOCK // len(self.schema_.label_names) or 1
        for top in range(0, len(data), step):
            scores, predicted = scorer(rows := slice(top, top + step))
            yield rows, self._probabilities(scores), predicted

    # What it stores

    @abstractmethod
    def _is_trained(self) -> bool: ...

    @abstractmethod
    def _stored(self) -> Stored: ...

    @classmethod
    @abstractmethod
    def _untrained(cls, description: dict[str, Any], device: str | torch.device) -> Self:
        """With the arguments that `_stored` described."""

    @abstractmethod
    def _restore(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Undoes `_stored`. The JSON may have been edited, so its sizes must take no memory."""


class Trainable(Model):
    """What a `Run` asks of a model."""

    @classmethod
    @abstractmethod
    def _setting_names(cls) -> Collection[str]: ...

    @classmethod
    @abstractmethod
    def _trained_in(
        cls, run: Run, settings: Mapping[str, Any], training: Dataset, held_out: Dataset | None
    ) -> Self:
        """A new model, fitted. The run's folder is claimed, and checkpoints may go there."""

    def _updated_in(self, run: Run, training: Dataset) -> Self:
        """This model after more rows. Only for a `Kind` that `updates`."""
        raise NotImplementedError

    def _figures_of_run(self, held_out: Dataset) -> dict[str, float]:
        return self.evaluate(held_out)

    def _panels(self) -> list[Panel]:
        """What curves.png shows of `history_`."""
        return []


def highest(values: np.ndarray, count: int | None) -> np.ndarray:
    """The places of the highest values, best first and the earlier in a tie. Sorts only those."""
    if count is None or count >= len(values):
        return np.argsort(-values, kind="stable")
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]
