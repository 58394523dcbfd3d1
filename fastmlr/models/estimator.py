"""A model of features as a scikit-learn estimator. A subclass adds its arguments and `_train`."""

import inspect
import numbers
import warnings
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastmlr.data import Dataset, as_dataset
from fastmlr.data.label_names import with_more_labels
from fastmlr.data.messages import some
from fastmlr.data.names import are_numbers
from fastmlr.encoders.base import Encoder, Matrix, fit_encoder
from fastmlr.labels import LabelMatrix, find_names
from fastmlr.metrics._arrays import as_vector
from fastmlr.models import evaluation, recording
from fastmlr.models.base import Trainable
from fastmlr.models.features import FeatureModel
from fastmlr.models.label_texts import LabelTexts, label_texts
from fastmlr.models.run import Run


class Estimator(FeatureModel, Trainable, MultiOutputMixin, ClassifierMixin, BaseEstimator):
    # With scikit-learn's metadata routing on, a search gives each fold's mask to both methods.
    __metadata_request__fit: ClassVar = {"known": True}
    __metadata_request__score: ClassVar = {"known": True}

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        known: Any = None,
        feature_names: Sequence[str] | None = None,
        label_names: Sequence[str] | None = None,
        descriptions: Mapping[str, str] | None = None,
    ) -> Self:
        """Trains from the start. If it fails, a fitted model stays as it was.

        Inputs are never changed. Named columns and labels are matched by name, or refused. Nested
        lists that could be a matrix are read as one: numbers in rows of one length, or a single
        name in every row. Sets and a Series of lists never are. A listed number is a name too,
        unless the labels are named by words: it is then a column's number.

        Args:
            X: features, [rows, features], with NaN for a missing one; or texts, [rows]. Or, with
                its labels, a `Dataset`, a DataFrame or a Hugging Face `Dataset`.
            y: 0/1 [rows, labels], with NaN for an unknown label; each row's labels, as a list or
                as a file's cell has them; one class per row; or the name of a column of `X`.
            sample_weight: how much each row counts beside the others, [rows]. 0 leaves it out.
            known: booleans like `y`, false where a label is unknown.
            feature_names: saved with the model; by default a DataFrame's columns, or numbers.
            label_names: likewise. Where `y` lists names, they are the labels to learn, in order.
            descriptions: for texts, what some labels mean, by name. A label there needs no row.

        Returns:
            This estimator.
        """
        data = as_dataset(
            X, y, known=known, feature_names=feature_names, label_names=label_names,
            kind=("table", "text"),
        )  # fmt: skip
        if (labels := data.labels) is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        if known is not None and not labels.known.all():
            _refuse_a_search_that_scores_without_known()
        if (weights := _read_weights(sample_weight, len(data))) is not None:
            if not weights.all():
                data, weights = data.subset(np.flatnonzero(weights)), weights[weights > 0]
            weights = weights / weights.mean() if weights.min() < 1 else None

        fresh = type(self)(**self._arguments())
        fresh.history_, fresh.thresholds_, fresh.descriptions_ = [], None, {}
        data = fresh._adopt_labels(_noting_skipped_numbers(data), descriptions)
        fresh._dtype = data.label_dtype
        fresh._learn(data, weights)
        self.__dict__ |= fresh.__dict__
        return self

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, known: Any = None
    ) -> float:
        """Measures `predict` against the known labels, which it reads as `evaluate` does.

        Args:
            X, y, known: labelled rows, as for `fit`.
            sample_weight: how much each row counts, [rows].

        Returns:
            Micro-F1, which for one class per row is the accuracy.
        """
        data = self._dataset(X, y, known)
        truth = evaluation.Truth.of(data.labels, self.label_names_)
        decisions = self._decisions(self._features(data.inputs))
        weights = _read_weights(sample_weight, len(data))
        return evaluation.micro_f1(decisions, truth.own, weights, truth.lacking)

    @property
    def classes_(self) -> np.ndarray:
        """The classes, for one class per row. Else the labels' numbers or, since scikit-learn
        would take two of those for one binary target, each label's own classes, 0 and 1.
        """
        count = len(self.label_names_)
        if self._classes is not None:
            return self._classes
        return np.arange(count) if count > 2 else np.tile([0, 1], (count, 1))

    @property
    def n_features_in_(self) -> int:
        """The number of `feature_names_` or, for texts, of the features made from them."""
        return len(getattr(self._trained(), "feature_names_", ())) or self._encoder.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """`feature_names_`, only if the columns of `X` had names."""
        if not self._trained().schema_.named_features:
            raise AttributeError("feature_names_in_ needs a fit to named columns")
        return np.array(self.feature_names_, object)

    @property
    def text_fields_(self) -> tuple[str | None, str | None] | None:
        """None unless it was fitted to texts. Then the names of `X` and `y`, where they had any."""
        schema = self._trained().schema_
        return (schema.text_field, schema.label_field) if schema.kind == "text" else None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.classifier_tags.multi_label = True
        return tags

    def _adopt_labels(self, data: Dataset, descriptions: Mapping[str, str] | None) -> Dataset:
        """Sets `schema_` and `descriptions_`. The result has a column for every described label."""
        if descriptions is not None and not (
            isinstance(descriptions, Mapping)
            and all(isinstance(x, str) for x in descriptions.values())
        ):
            raise TypeError(f"descriptions must map labels to texts, got {descriptions!r:.60}")
        if descriptions and data.schema.kind != "text":
            raise ValueError("descriptions teach only a model of texts, but X has features")
        given = (data.descriptions or {}) | {str(x): y for x, y in (descriptions or {}).items()}
        before, data = len(data.schema.label_names), with_more_labels(data, list(given))
        names = data.schema.label_names
        if new := names[before:]:
            warnings.warn(
                f"no row has the described labels {some(new)}; they are added", stacklevel=3
            )
        own = (names[at or 0] for at in find_names(list(given), names))
        self.descriptions_ = self.descriptions_ | dict(zip(own, given.values(), strict=True))
        self.schema_ = data.schema
        return data

    def _label_texts(self) -> LabelTexts:
        is_text = self.schema_.kind == "text"
        return label_texts(self.label_names_ if is_text else [], self.descriptions_)

    def _learn(self, data: Dataset, weights: np.ndarray | None) -> None:
        self._encoder, x = self._fit_encoder(data, self._label_texts().texts)
        labels = data.labels
        if len(bare := recording.only_positives(labels)):  # they would be given to every row
            names = some([self.label_names_[at] for at in bare])
            message = f"next to no negative is known of {names}, so unknown entries count as such"
            warnings.warn(message, stacklevel=3)
            labels = recording.completed(labels, bare)
        self._train(x, labels, weights)

    def _fit_encoder(self, data: Dataset, label_texts: Sequence[str]) -> tuple[Encoder, Matrix]:
        name, progress = getattr(self, "encoder", None), getattr(self, "verbose", False)
        return fit_encoder(data, label_texts, name, str(self.device), progress)

    @abstractmethod
    def _train(self, x: Matrix, labels: LabelMatrix, weights: np.ndarray | None) -> None:
        """`x` is encoded. `weights` [rows] are above 0 with a mean of 1, or None if all equal."""

    def _trained(self) -> Self:
        if not self._is_trained():
            check_is_fitted(self)
        return self

    def _arguments(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    @classmethod
    def _setting_names(cls) -> Collection[str]:
        return inspect.signature(cls).parameters.keys() - {"device"}

    @classmethod
    def _trained_in(
        cls, run: Run, settings: Mapping[str, Any], training: Dataset, held_out: Dataset | None
    ) -> Self:
        return cls(**{"device": run.device, "verbose": run.progress, **settings}).fit(training)


def _noting_skipped_numbers(data: Dataset) -> Dataset:
    """Rows that list the labels 3 and 7 give eight columns, of which six are no labels."""
    labels, skipped = data.labels, []
    if labels.from_lists and are_numbers(data.schema.label_names):
        skipped = np.setdiff1d(np.arange(labels.shape[1]), labels.positives.indices).tolist()
    return data._with_schema(skipped_numbers=skipped)


def _read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """float64 [rows] with a maximum of 1, or None where all rows weigh the same."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, sample_weight)
    weights = as_vector("sample_weight", sample_weight, rows)
    if not weights.any():
        raise ValueError("sample_weight must hold a non-zero number, but all weights are zero")
    return weights / weights.max() if weights.min() < weights.max() else None


def _refuse_a_search_that_scores_without_known() -> None:
    """Its scores would take unknown labels for negatives. scikit-learn tells an estimator nothing
    of the search that fits it, so this looks at what the caller has set aside for the scorer.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("sklearn.") and "known" not in (
            frame.f_locals.get("score_params", ["known"]) or ()
        ):
            raise ValueError(
                "this search would score unknown labels as negatives. Mark them in Y, as "
                "np.where(known, Y, np.nan), and give cv as a splitter such as KFold(5); or turn "
                "on scikit-learn's metadata routing. Either way, leave scoring unset"
            )
