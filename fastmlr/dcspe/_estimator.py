import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fastmlr import store
from fastmlr._core import checks
from fastmlr._core.rebuilding import rebuilding
from fastmlr._trainers import results
from fastmlr._trainers.settings import as_json
from fastmlr.data import Schema, as_dataset
from fastmlr.data.in_memory import _label_cells
from fastmlr.data.names import column_names
from fastmlr.dcspe import _saving, _settings, _text
from fastmlr.dcspe._arrays import (
    Matrix,
    canonical,
    from_torch,
    read_known,
    read_targets,
    read_weights,
)
from fastmlr.dcspe._calibration import micro_f1
from fastmlr.dcspe._decoding import Decoder, embed
from fastmlr.dcspe._methods import METHODS
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._scaling import Scaler
from fastmlr.dcspe._search import search
from fastmlr.dcspe._training import Report, Task
from fastmlr.labels import LabelMatrix
from fastmlr.metrics._blocks import totals_in_blocks
from fastmlr.ops.nearest import nearest
from fastmlr.terminal import progress_bar


class DCSPE(MultiOutputMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Multi-label classification through a latent space that keeps the label sets' geometry.

    A scikit-learn estimator. Arrays may be NumPy, SciPy sparse, pandas or torch. Wherever features
    go, a list or Series of texts may go instead. An argument left at None takes its value from the
    preset; docs/dcspe.md has those values.

    Args:
        n_components: the size M of the latent space, or as a float its share of the labels.
        preset: "default", or "paper" for the published method.
        lam: the weight λ of the deep CCA term, or a list to search on held-out rows.
        alpha: the weight α of the Gram terms within that term.
        stress_weight: the weight of the stress term.
        n_neighbors: the paper's k: how many of the nearest label sets keep their distance.
        margin: the paper's m: the distance of all other sets.
        hidden_size: the width q of each hidden layer.
        hidden_layers: their number h_p.
        dropout: the rate after each hidden layer.
        input_dropout: the rate on the features.
        epochs: the most passes over the rows; by default more for fewer rows.
        batch_size: the rows r of a step.
        learning_rate: AdamW's peak rate.
        weight_decay: AdamW's decay.
        validation_fraction: the share of rows held out to choose λ, the stop and the decoding.
        patience: checks with no gain before training finishes early, or None for never.
        n_voters: how many of the nearest training rows vote on a row's labels.
        vote_share: the vote's share of a score, beside the classifiers'; by default chosen.
        linear_share: the linear model's share of their logit, beside the head's; by default
            chosen. With 0 it is not trained.
        threshold: the score that `predict` needs; by default chosen.
        n_jobs: joblib's workers for the search over λ.
        device: where to train and predict.
        backend: "auto" for the kernels, or "reference" for plain PyTorch.
        verbose: show progress on standard error.
        random_state: the same one, with the same device and threads, gives the same model.

    Attributes:
        history_: a record of each epoch, with its "epoch" and "loss".
        lam_: the λ that was used.
        lam_scores_: each searched λ's held-out Micro-F1.
        feature_names_: one for each column of `X` or, for texts, the vocabulary.
        label_names_: one for each column of the scores.
        text_fields_: None unless it was fitted to texts. It is then the names of `X` and `y`, each
            None if it had none, and the commands look for those fields in new files.

    Example:
        >>> import numpy as np
        >>> import fastmlr
        >>> X = np.random.default_rng(0).normal(size=(300, 4))
        >>> Y = X[:, :2] > 0
        >>> model = fastmlr.DCSPE(8, hidden_size=32, epochs=30, batch_size=50, random_state=0)
        >>> model = model.fit(X, Y, label_names=["east", "north"])
        >>> model.predict([[2, -2, 0, 0], [2, 2, 0, 0]]).tolist()
        [[True, False], [True, True]]
        >>> model.evaluate(X, Y)["micro_f1"] > 0.85
        True
        >>> texts = ["Oil prices rise", "Wheat and oil", "A poor wheat crop"]
        >>> model = model.fit(texts, [["oil"], ["grain", "oil"], ["grain"]])
        >>> model.label_names_, model.predict(["The wheat crop"]).tolist()
        (['grain', 'oil'], [[1, 0]])
    """

    __module__ = "fastmlr.dcspe"
    # With scikit-learn's metadata routing on, a search gives each fold's mask to both methods.
    __metadata_request__fit: ClassVar = {"known": True}
    __metadata_request__score: ClassVar = {"known": True}
    # A pickle from before there were texts has neither of these.
    _vectoriser: Any = None
    text_fields_: tuple[str | None, str | None] | None = None

    def __init__(
        self,
        n_components: int | float = 128,
        *,
        preset: str = "default",
        lam: float | Sequence[float] | None = None,
        alpha: float | None = None,
        stress_weight: float | None = None,
        n_neighbors: int = 10,
        margin: float | None = None,
        hidden_size: int = 512,
        hidden_layers: int = 1,
        dropout: float | None = None,
        input_dropout: float | None = None,
        epochs: int | None = None,
        batch_size: int = 200,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        validation_fraction: float | None = None,
        patience: int | None = 5,
        n_voters: int = 100,
        vote_share: float | None = None,
        linear_share: float | None = None,
        threshold: float | None = None,
        n_jobs: int | None = None,
        device: str | torch.device = "cpu",
        backend: str = "auto",
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components, self.preset = n_components, preset
        self.lam, self.alpha, self.stress_weight = lam, alpha, stress_weight
        self.n_neighbors, self.margin = n_neighbors, margin
        self.hidden_size, self.hidden_layers = hidden_size, hidden_layers
        self.dropout, self.input_dropout = dropout, input_dropout
        self.epochs, self.batch_size = epochs, batch_size
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.validation_fraction, self.patience = validation_fraction, patience
        self.n_voters, self.vote_share, self.threshold = n_voters, vote_share, threshold
        self.linear_share = linear_share
        self.n_jobs, self.device, self.backend = n_jobs, device, backend
        self.verbose, self.random_state = verbose, random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        known: Any = None,
        feature_names: Sequence[str] | None = None,
        label_names: Sequence[str] | None = None,
    ) -> Self:
        """Trains from the start. If it fails, a fitted model stays as it was.

        Args:
            X: features, [rows, features]. NaN marks a missing one. Or texts, [rows].
            y: 0/1 [rows, labels], with NaN for an unknown label; a list of names for each row; or
                one class per row, [rows].
            sample_weight: how much each row counts beside the others, [rows]. 0 leaves it out.
            known: booleans like `y`, false where a label is unknown.
            feature_names: saved with the model; by default a DataFrame's columns, or numbers.
            label_names: likewise. Where `y` lists names, they are the labels to learn, in order.

        Returns:
            This estimator.
        """
        if y is None:
            raise ValueError("DCSPE requires y to be passed, but the target y is None")
        fresh = type(self)(**self.get_params())
        fresh._fit(X, y, sample_weight, known, feature_names, label_names)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fresh.__dict__)
        return self

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, known: Any, feature_names: Any, label_names: Any
    ) -> None:
        self._vectoriser = self.text_fields_ = None
        if (texts := _text.as_texts(X)) is not None:
            if feature_names is not None:
                raise ValueError("feature_names must be None for texts, whose words name them")
            self.text_fields_ = _text.field_name(X), _text.field_name(y)
            self._vectoriser, X = _text.fit_vectoriser(texts)
            feature_names = self._vectoriser.get_feature_names_out()
        if isinstance(y, list | tuple | pd.Series | np.ndarray) and _label_cells(y, None):
            listed = as_dataset(np.zeros((len(y), 1)), y, label_names=label_names).labels
            y, label_names = listed.positives.astype(np.int32), listed.names
        x, targets = self._validate(X, reset=True), read_targets(y, known)
        labels = targets.labels
        if labels.shape[0] != x.shape[0]:
            raise ValueError(f"Y must have X's {x.shape[0]} rows, got {labels.shape[0]}")
        checks.choice("preset", self.preset, tuple(METHODS))
        method = METHODS[self.preset]
        batch_size = checks.integer("batch_size", self.batch_size, 1)
        unknown = math.prod(labels.shape) - labels.known.count()
        if unknown and not method.masks_unknown_labels:
            raise ValueError(
                f"preset={self.preset!r} needs every label known, got {unknown} unknown; the "
                "default preset masks them"
            )
        self._one_class_per_row = targets.classes is not None
        self.classes_ = np.arange(labels.shape[1]) if targets.classes is None else targets.classes
        self._dtype = targets.dtype
        if label_names is None:
            label_names = self.classes_ if self._one_class_per_row else getattr(y, "columns", None)
        if feature_names is None:
            feature_names = getattr(X, "columns", None)
        self.feature_names_ = column_names("feature_names", feature_names, x.shape[1])
        self.label_names_ = list(column_names("label_names", label_names, labels.shape[1]))

        if (weights := read_weights(sample_weight, x.shape[0])) is not None:
            if not weights.all():
                kept = weights > 0
                x, labels, weights = x[kept], labels[kept], weights[kept]
            weights = weights / weights.mean() if weights.min() < 1 else None
        self._scaler = Scaler.fit(x) if texts is None else Scaler.of_unit_rows(x)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        device = checks.device("device", self.device)
        x = self._scaler(x)
        defaults = method.defaults_for(x, batch_size)
        settings = _settings.resolve(self.get_params(), defaults, labels.shape[1])
        task = Task(x, labels, settings, seed, device, weights)
        self.lam_, self.lam_scores_ = settings.lam[0], {}
        if len(settings.lam) > 1:
            with self._progress("values of λ") as report:
                self.lam_scores_ = search(method, task, self.n_jobs, report)
            self.lam_ = settings.lam[
                np.nan_to_num([self.lam_scores_[x] for x in settings.lam], nan=-1).argmax()
            ]
        with self._progress("epochs") as report:
            self._decoder, self.history_ = method.fit(
                task, method.geometry(task), self.lam_, report
            )
        self.network_.generator = None

    @property
    def network_(self) -> DCSPENetwork:
        """The trained network. It takes scaled features, so use `transform` for new rows."""
        return self._fitted().network

    @property
    def threshold_(self) -> float | None:
        """The score that `predict` needs. None for the paper's preset, which predicts a set."""
        return self._fitted().choices.get("threshold")

    @property
    def vote_share_(self) -> float | None:
        """The vote's share of a score. None for the paper's preset, which has no vote."""
        return self._fitted().choices.get("vote_share")

    @property
    def linear_share_(self) -> float | None:
        """The linear model's share of a logit. None for the paper's preset, which has none."""
        return self._fitted().choices.get("linear_share")

    def predict(self, X: Any, *, sparse_output: bool = False) -> Any:
        """Decides each row's labels.

        Args:
            X: features, [rows, features]. A DataFrame's columns are matched by name.
            sparse_output: give a SciPy `csr_array`, and never hold [rows, labels] at once.

        Returns:
            0/1 [rows, labels] in the dtype that `fit` was given; or classes, [rows], if it was
            given one class per row.
        """
        x = self._scaled(X)
        if self._one_class_per_row:
            if sparse_output:
                raise ValueError("sparse_output needs a model of label sets, not one class per row")
            best = [scores.argmax(axis=1) for _, scores in self._scores(x)]
            return self.classes_[np.concatenate(best)]
        if sparse_output:
            parts = [sparse.csr_array(part) for _, part in self._decoder.decisions(x)]
            return sparse.vstack(parts, format="csr", dtype=self._dtype)
        return self._gather(self._decoder.decisions(x), x.shape[0], self._dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Scores every label. With the paper's preset they rank, but are not probabilities.

        Args:
            X: features, [rows, features].

        Returns:
            float32 [rows, labels], between 0 and 1.
        """
        x = self._scaled(X)
        return self._gather(self._scores(x), x.shape[0], np.dtype(np.float32))

    def predict_topk(self, X: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Finds each row's best labels. It never holds all the scores at once.

        Args:
            X: features, [rows, features].
            k: how many labels.

        Returns:
            The float32 scores and the int64 label numbers, both [rows, k], best first.
        """
        x = self._scaled(X)
        k = checks.integer("k", k, 1, len(self.classes_))
        best = [torch.from_numpy(scores).topk(k) for _, scores in self._scores(x)]
        scores, indices = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
        return scores, indices

    def transform(self, X: Any) -> np.ndarray:
        """Maps rows into the latent space.

        Args:
            X: features, [rows, features].

        Returns:
            Fp(X), float32 [rows, n_components].
        """
        return embed(self.network_, self._scaled(X)).cpu().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Names the columns of `transform`.

        Args:
            input_features: not used; scikit-learn passes it.

        Returns:
            "dcspe0", "dcspe1" and so on, [n_components].
        """
        return np.array([f"dcspe{i}" for i in range(self._fitted().points.shape[1])], object)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, known: Any = None) -> float:
        """Measures `predict` against the known labels.

        Args:
            X: features, [rows, features].
            y: the truth, as for `fit`. A DataFrame's columns are matched by name.
            sample_weight: how much each row counts, [rows].
            known: booleans like `y`, false where a label is unknown.

        Returns:
            Micro-F1, which for one class per row is the accuracy.
        """
        self._fitted()
        if self._one_class_per_row:
            right = self.predict(X) == np.ravel(from_torch(y))
            return float(np.average(right, weights=read_weights(sample_weight, len(right))))
        x = self._scaled(X)
        labels, weights = self._truth(y, known, x.shape[0]), read_weights(sample_weight, x.shape[0])
        return micro_f1(self._decoder.decisions(x), labels, weights)

    def evaluate(
        self, X: Any, y: Any, *, known: Any = None, per_class: bool = False
    ) -> dict[str, Any]:
        """Gives the figures of `fastmlr evaluate`, over the known labels, in bounded memory.

        Args:
            X: features, [rows, features].
            y: the truth, as for `fit`. A DataFrame's columns are matched by name.
            known: booleans like `y`, false where a label is unknown.
            per_class: add the key "per_class", with each label's ap, precision, recall and f1.

        Returns:
            `metrics.summary`, with the micro and macro precision and recall.
        """
        x = self._scaled(X)
        labels = self._truth(y, known, x.shape[0])
        totals = totals_in_blocks(labels, lambda rows: self._answer(x[rows]))
        return results.report(self.label_names_, *totals, per_class)

    def neighbours(self, label: str | int, k: int = 10) -> dict[str, float]:
        """Finds the labels nearest to one in the latent space.

        A label lies at the centre of its training rows or, with the paper's preset, at Fe of the
        set that holds it alone.

        Args:
            label: a name or a column number.
            k: the most neighbours to give.

        Returns:
            Their names with their distances, nearest first.
        """
        decoder, names = self._fitted(), self.label_names_
        if isinstance(label, str):
            if label not in names:
                raise ValueError(f"label must be one of the model's label names, got {label!r}")
            label = names.index(label)
        label = checks.integer("label", label, 0, len(names) - 1)
        k = checks.integer("k", k, 1)
        placed, points = decoder.label_points()
        if label not in placed:
            raise ValueError(
                f"label {names[label]!r} is in no training row, so it has no neighbours"
            )
        own = points[placed.index(label), None]
        distances, indices = (x[0].tolist() for x in nearest(own, points, min(k + 1, len(placed))))
        found = [(placed[i], x) for i, x in zip(indices, distances, strict=True)]
        return dict([(names[other], x) for other, x in found if other != label][:k])

    def save(self, path: store.PathLike) -> None:
        """Writes model.json and a safetensors file, and replaces a model that is there.

        Args:
            path: a folder, which is made if need be.
        """
        decoder = self._fitted()
        description, tensors = _saving.flatten(self._scaler, decoder)
        description |= {
            "arguments": {name: as_json(x) for name, x in self.get_params().items()},
            "feature_names": _saving.flatten_names(self.feature_names_),
            "label_names": self.label_names_,
            "named_columns": hasattr(self, "feature_names_in_"),
            "classes": as_json(self.classes_) if self._one_class_per_row else None,
            "dtype": self._dtype.str,
            "lam": self.lam_,
            "lam_scores": as_json(list(self.lam_scores_.items())),
            "history": self.history_,
            "text_fields": self.text_fields_,
        }
        if self._vectoriser is not None:
            tensors["idf"] = torch.tensor(self._vectoriser.idf_)
        store.save(path, _saving.KIND, _saving.FORMAT_VERSION, description, tensors)

    @classmethod
    def load(cls, path: store.PathLike, *, device: str | torch.device = "cpu") -> Self:
        """Opens a saved model.

        Args:
            path: a folder that `save` or `fastmlr train dcspe` wrote.
            device: where to predict.

        Returns:
            The fitted estimator.
        """
        saved, tensors = store.load(path, _saving.KIND, _saving.FORMAT_VERSION)
        with rebuilding(path, tensors):
            model = cls(**saved["arguments"] | {"device": device})
            model._scaler, decoder = _saving.rebuild(saved, tensors)
            features = _saving.rebuild_feature_names(saved["feature_names"], model._scaler)
            model.feature_names_, model.n_features_in_ = features, len(features)
            model._vectoriser = model.text_fields_ = None
            if saved.get("text_fields"):
                text, labels = saved["text_fields"]
                model.text_fields_ = text, labels
                model._vectoriser = _text.rebuild_vectoriser(features, tensors["idf"].numpy())
            n_labels = decoder.labels.shape[1]
            model.label_names_ = list(column_names("labels", saved["label_names"], n_labels))
            if saved["named_columns"]:
                model.feature_names_in_ = np.array(model.feature_names_, object)
            model._dtype, classes = np.dtype(saved["dtype"]), saved["classes"]
            model._one_class_per_row = classes is not None
            model.classes_ = np.array(classes, model._dtype) if classes else np.arange(n_labels)
            model.lam_, model.history_ = saved["lam"], saved["history"]
            model.lam_scores_ = {
                lam: math.nan if x is None else x for lam, x in saved["lam_scores"]
            }
        model._decoder = decoder.to(checks.device("device", device))
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_saving.migrate_pickled(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.classifier_tags.multi_label = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _fitted(self) -> Decoder:
        check_is_fitted(self)
        return self._decoder

    def _validate(self, X: Any, reset: bool) -> Matrix:
        return validate_data(
            self, canonical(X), reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan",
        )  # fmt: skip

    def _scaled(self, X: Any) -> Matrix:
        self._fitted()
        if self._vectoriser is not None:
            X = _text.vectorise(self._vectoriser, X)
        elif _text.as_texts(X) is not None:
            raise TypeError("this model was fitted to features, so X must not be texts")
        elif isinstance(X, pd.DataFrame):
            columns = pd.Index(map(str, X.columns))
            if columns.is_unique and sorted(columns) == sorted(self.feature_names_):
                X = X.iloc[:, columns.get_indexer(self.feature_names_)]
        return self._scaler(self._validate(X, reset=False))

    def _truth(self, y: Any, known: Any, rows: int) -> LabelMatrix:
        """With the columns in the model's order."""
        like = None if self._one_class_per_row else Schema(kind="table")
        if isinstance(y, list | tuple | pd.Series | np.ndarray) and _label_cells(y, like):
            x = np.zeros((len(y), 1))
            y = as_dataset(x, y, like=like, label_names=self.label_names_).labels.positives
        elif isinstance(y, pd.DataFrame) and sorted(map(str, y.columns)) == sorted(
            self.label_names_
        ):
            order = pd.Index(map(str, y.columns)).get_indexer(self.label_names_)
            y, known = y.iloc[:, order], read_known(known, y.shape)[:, order]
        elif self._one_class_per_row and np.shape(y)[1:] in ((), (1,)):
            y = np.reshape(np.asarray(from_torch(y)), (-1, 1)) == self.classes_
        labels = read_targets(y, known, training=False).labels
        if labels.shape != (shape := (rows, len(self.classes_))):
            raise ValueError(f"Y must have the predictions' shape {shape}, got {labels.shape}")
        if not labels.known.count():
            raise ValueError("known must be true somewhere, but every label is unknown")
        return labels

    def _scores(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        for rows, scores in self._decoder.scores(x):
            yield rows, scores / scores.sum(1, keepdims=True) if self._one_class_per_row else scores

    def _answer(self, x: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the decisions, both [rows, labels], without scoring twice."""
        scores = self._gather(self._scores(x), x.shape[0], np.dtype(np.float32))
        if self._one_class_per_row:
            return scores, scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
        if self.threshold_ is None:
            return scores, self._gather(self._decoder.decisions(x), x.shape[0], np.dtype(bool))
        return scores, scores >= self.threshold_

    def _gather(
        self, parts: Iterator[tuple[slice, np.ndarray]], n: int, dtype: np.dtype
    ) -> np.ndarray:
        result = np.empty((n, len(self.classes_)), dtype)
        for rows, part in parts:
            result[rows] = part
        return result

    @contextmanager
    def _progress(self, what: str) -> Iterator[Report]:
        if not self.verbose:
            yield lambda done, planned: None
            return
        with progress_bar() as bar:
            line = bar.add_task(what)
            yield lambda done, planned: bar.update(line, completed=done, total=planned)
