"""DP-SGD behind scikit-learn's interface. docs/tables.md lists where it departs from that."""

import dataclasses
import functools
import math
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..data import manifest as manifests
from ..data.examples import Examples
from ..data.ids import as_cells, number_units, splits
from ..data.labels import Labels
from ..data.manifest import Manifest
from ..data.source import Options
from ..data.tables.cells import Cells, normal
from ..data.tables.table import Table, check_header, from_python
from ..data.tabular import Tabular
from ..deploy import onnx
from ..dp.accounting import attacks
from ..dp.accounting.ledger import Accountant
from ..dp.mechanism.statistics import NoisedStatistics
from ..methods import DPSGDConfig
from ..methods.dpsgd.step import METHOD
from ..models.classifier import Classifier
from ..ops.noise import NoiseStream
from ..report import page as pages
from ..runtime import storage
from ..tasks.supervised import Supervised
from ..training import published, setup
from ..training.classifiers import make_task
from ..training.labelled import Labelled
from ..training.preparation import PreparedData, budget_of
from ..training.results import sizes_of
from ..training.run_folder import RunFolder
from ..training.settings import DataSettings, ModelSettings
from .pipelines import Pipeline

# The calibration's share of the budget, in μ². It is small, but uses all the rows, and so gives a
# better temperature than the command line gets from its held-out fifth.
FOR_CALIBRATION = 0.01
OUTSIDE_THE_FIT = (
    "Steps of a pipeline that were fitted before this estimator, the other fits of a search, and "
    "scores that you compute on the same people are outside this ε."
)
MOST_SPARSE_CELLS = 2**30  # each column is made dense in turn, and keeps a code for every row


class _Reader(Labelled[DPSGDConfig]):
    """Trains on every row: scikit-learn's users hold out their own."""

    def shares(self) -> dict[str, float]:
        return {"train": 1.0}

    @property
    def calibration_mu(self) -> float:
        classifies = self.declared.task == "classify"
        return budget_of(self.config) * math.sqrt(FOR_CALIBRATION) if classifies else 0.0

    def prepare(self) -> PreparedData:
        """No unit is held out, so every unit pays for the temperature."""
        prepared = super().prepare()
        assert prepared.cost is not None
        return dataclasses.replace(prepared, cost=prepared.cost.then(self.calibration_mu))

    def split(self, prepared: Any) -> dict[str, Any]:
        train = self.parse(prepared.manifest)[0]
        return {"train": train, "test": train[np.arange(1)]}


def _sparse_table(matrix: sparse.csc_array) -> Table:
    rows, width = matrix.shape
    if rows * width > MOST_SPARSE_CELLS:
        raise ValueError(
            f"X has {rows:,} rows of {width:,} columns, and the limit is {MOST_SPARSE_CELLS:,} "
            "cells, zeros included. pk.train(config, data=(X, y)) takes a larger sparse matrix"
        )

    def column(place: int) -> pa.Array:
        return pa.array(matrix[:, [place]].toarray().ravel(), from_pandas=True)

    check_header("X", names := [*map(str, range(width))])
    columns = {name: functools.partial(column, place) for place, name in enumerate(names)}
    return Table("X", dict(columns), np.arange(rows), inferred=True)


def _caller_has_groups() -> bool:
    """Whether scikit-learn is calling on behalf of a search or a cross-validation that was given
    groups. Without metadata routing these go to the splitter alone, and an estimator has no other
    way to learn of them. With n_jobs, another thread than the search's own may be cloning."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals.get("__name__", "").startswith("sklearn."):
                names = frame.f_locals
                for own in (names, names.get("params"), names.get("fit_params")):
                    if isinstance(own, Mapping) and own.get("groups") is not None:
                        return True
    return False


class _Private(BaseEstimator):
    _task: str
    _searched_by_groups = False
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        epsilon: float = 3.0,
        *,
        delta: float | None = None,
        unit: str | int | None = None,
        schema: Mapping[Any, Any] | None = None,
        model: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        max_grad_norm: float | None = None,
        rows_per_unit: int = 8,
        random_state: Any = None,
        noise_seed: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.schema, self.model = epsilon, delta, schema, model
        self.unit, self.epochs, self.batch_size, self.lr = unit, epochs, batch_size, lr
        self.max_grad_norm, self.rows_per_unit = max_grad_norm, rows_per_unit
        self.random_state, self.noise_seed = random_state, noise_seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic, tags.input_tags.allow_nan = self.noise_seed is None, True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """A search clones in its own process, but may fit in others."""
        clone: Self = super().__sklearn_clone__()
        if self._searched_by_groups or _caller_has_groups():
            clone._searched_by_groups = True
        return clone

    def _table(self, X: Any, *, reset: bool) -> Table:
        """A DataFrame's columns keep their types, so that texts and dates can be among them."""
        if hasattr(X, "iloc") and X.ndim == 2 and X.size:
            known = [*getattr(self, "feature_names_in_", ())]
            if not reset and self.unit in known and self.unit not in X.columns:
                X = X.copy(deep=False)  # predicting needs no ids
                X.insert(min(known.index(self.unit), X.shape[1]), self.unit, None)
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [X.iloc[:, place] for place in range(X.shape[1])]
        else:
            X = validate_data(
                self, X, reset=reset, accept_sparse="csc", ensure_all_finite="allow-nan"
            )
            if sparse.issparse(X):
                return _sparse_table(X)
            columns = list(X.T)
        names = getattr(self, "feature_names_in_", range(len(columns)))
        return from_python("X", dict(zip(map(str, names), columns, strict=True)))

    def _ids(
        self, X: Any, table: Table, groups: Any, pipeline: Pipeline
    ) -> tuple[str | None, Cells | None]:
        """The name of the unit's column, and each row's id."""
        if self.unit is None:
            declined = self.get_metadata_routing().fit.requests["groups"] is False
            if groups is None and self._searched_by_groups and not declined:
                raise ValueError(
                    "scikit-learn gave the groups to the splitter alone, so single rows would be "
                    "protected. Keep the ids as a column of X, and name it with unit="
                )
            return None, None if groups is None else as_cells(groups)
        names, own = [*table.spellings], [*getattr(X, "columns", ())]
        if self.unit in own:
            name = names[own.index(self.unit)]
        elif normal(self.unit) in table.index:
            name = normal(self.unit)
        elif normal(self.unit) in pipeline.given:
            name = pipeline.follow(normal(self.unit))
        elif isinstance(self.unit, int) and -len(names) <= self.unit < len(names):
            name = names[self.unit]
        else:
            raise ValueError(f"X has no column {self.unit!r}, which unit names")
        ids = table.index[name] if name in table.index else pipeline.ids(name)
        if groups is not None:
            ours, theirs = number_units(ids.distinct.to_pylist())[ids.codes], number_units(groups)
            if splits(ours, theirs) or ours.max() != theirs.max():
                raise ValueError(
                    f"the groups differ from the column {self.unit!r}, and only one can be "
                    "protected. If the groups are for a splitter, set_fit_request(groups=False)"
                )
        return name, ids

    def _manifest(self, unit: str | None, by_person: bool) -> Manifest:
        content = {str(name): rule for name, rule in (self.schema or {}).items()}
        found = manifests.checked(content, "schema")
        if (found.unit or found.spent) and bool(found.unit) != by_person:
            raise ValueError(
                f"the schema protects each {found.unit or 'row'}, so fit "
                f"{'needs those ids as' if found.unit else 'takes no'} unit or groups"
            )
        if unit and found.unit and normal(found.unit) != unit:
            raise ValueError(f"the schema protects each {found.unit}, but unit is {self.unit!r}")
        return found.but(task=self._task, unit=found.unit or unit)

    def _fit(self, X: Any, y: np.ndarray, groups: Any, **declared: Any) -> Manifest:
        table = self._table(X, reset=True)
        if len(y) != len(table) or (groups is not None and len(groups) != len(y)):
            raise ValueError("X, y and groups have inconsistent numbers of samples")
        pipeline = Pipeline(X, table)
        unit, ids = self._ids(X, table, groups, pipeline)
        if pipeline.same_rows or ids is None:
            table.index |= pipeline.hidden_ids()
        manifest = self._manifest(unit, ids is not None).given(**declared)
        source = Tabular.of(table, manifest, Options(training=True, labelled=False))
        source = dataclasses.replace(source, labels=Labels.of(y, "y"), ids=ids, patient=True)
        source.declare(manifest, Options(training=True, strict=True))
        names = ("epsilon", "delta", "model", "epochs", "batch_size", "lr", "max_grad_norm")
        config = DPSGDConfig(
            **{name: getattr(self, name) for name in (*names, "rows_per_unit", "noise_seed")},
            seed=int(check_random_state(self.random_state).randint(2**31)),
            device="cpu",
        )
        found = setup.prepare(METHOD, reader := _Reader(config, setup.Given(data=source)))
        if found.problems:
            warnings.warn(
                f"{len(found.problems)} rows added nothing to the training, such as "
                f"{found.problems[0]}. A class that too few rows have is not learnt unless it is "
                "declared.",
                stacklevel=3,
            )
        rule: Any = METHOD.trainer(found.config, found.train).fit().rule
        self.epsilon_, self.delta_ = rule.epsilon(rule.steps), found.config.delta
        self.preparation_epsilon_ = rule.preparation_epsilon
        self.module_ = found.train.module.eval()
        self.module_.zero_grad()
        self._learnt, task = found.prepared.manifest, found.train
        self._settings = published.public(found.content())
        self._spent = rule.ledger.state_dict()
        self._figures = {
            "method": config.method,
            **sizes_of({"train": task}, found.prepared),
            "steps": rule.steps,
            "private": self.noise_seed is None,
            **rule.spending(),
            "guarantee": rule.guarantee(),
        }
        self.temperature_, self._made = 1.0, pages.today()
        if mu := reader.calibration_mu:
            statistics = NoisedStatistics(mu, 0, NoiseStream(self.noise_seed)._child("scores"))
            self.temperature_ = task.calibrate(task.outputs(), statistics, 1) or 1.0
            self._figures["calibration_temperature"] = self.temperature_
        return self._learnt

    @property
    def _metrics(self) -> dict[str, Any]:
        """The attacks are bounded only when they are asked for, as a search makes many fits."""
        profile = Accountant.of(self._spent)._profile()
        return self._figures | attacks.figures(profile, self.epsilon_, self._figures["delta"])

    def _task_on(self, examples: Examples) -> Supervised:
        classifier = Classifier(self.module_)
        settings = DataSettings(), ModelSettings(device=str(classifier.device))
        return make_task(classifier, examples, self._learnt, *settings, lambda _: classifier)

    def _answers(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        manifest, table = self._learnt, self._table(X, reset=False)
        task = self._task_on(
            Tabular.of(table, manifest, Options(labelled=False)).examples(manifest)
        )
        return task.answers(task.outputs().double() / self.temperature_, manifest).numpy()

    def statement(self) -> str:
        """The guarantee in plain words, with what an attacker can gain."""
        from ..report import summary

        check_is_fitted(self)
        sentences = [self._metrics["guarantee"]]
        if self._metrics["private"]:
            sentences += [summary.attacker(self._settings, self._metrics), OUTSIDE_THE_FIT]
        return " ".join(sentences)

    def _html(self) -> str:
        from ..report import runs

        check_is_fitted(self)
        blank = np.zeros((1, *self._settings["input_shape"]), np.float32)
        page = runs.public(self._settings, self._metrics, self._made, [OUTSIDE_THE_FIT])
        runs.importance(page, self._task_on(Examples(blank, np.zeros(1, int))).importance())
        runs.trained(page, self._settings, self._metrics, f"Through {type(self).__name__}.")
        runs.details(page, self._metrics, ())
        runs.settings(page, self._settings)
        return page.html()

    def report(self, path: str | Path | None = None) -> Path:
        """Writes the command's report. It has no scores, since the fit held nothing out.

        Args:
            path: A file that does not exist yet. By default report.html.

        Returns:
            The file.
        """
        content = self._html().encode()
        storage.write_atomically(file := storage.new_file(path, "report.html"), content, 0o644)
        return file

    def _write(self, folder: RunFolder) -> None:
        folder.write_config(self._settings)
        folder.write_weights(self.module_.state_dict())
        folder.write_json("metrics.json", self._metrics)

    def save(self, path: str | Path) -> Path:
        """Writes a run folder, which `pk.load`, `predict`, `export` and `compare` take.

        Args:
            path: A new or empty folder.

        Returns:
            The folder.
        """
        page, folder = self._html(), RunFolder(path)
        with folder.claimed(resume=False):
            folder.write("report.html", page)
            self._write(folder)
        return folder.path

    def export_onnx(self, path: str | Path = "model.onnx") -> dict[str, Any]:
        """As `pk.export_onnx`. An array's columns are the inputs "0", "1" and so on.

        Args:
            path: A file that ends in .onnx, or a folder for model.onnx.

        Returns:
            The file's path, and its inputs and outputs.
        """
        check_is_fitted(self)
        with tempfile.TemporaryDirectory() as place, RunFolder(place).claimed(resume=False):
            self._write(RunFolder(place))
            return onnx.export_onnx(place, path, trust_code=True)


def _targets(estimator: BaseEstimator, y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    return check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=dtype, input_name="y")


class PrivateClassifier(ClassifierMixin, _Private):
    """A classifier that is (`epsilon`, `delta`)-differentially private for one row, or for all the
    rows of a person if `unit` names their column. It takes unscaled arrays, sparse matrices
    and DataFrames.

    The number of units, the classes, and the columns' types and ranges are learnt within that
    budget, unless `classes` and `schema` declare them.
    `random_state` fixes the initial weights, and never the noise.
    `noise_seed` does, for tests, and the model is then not private.
    Every fit, as in a cross-validation, spends its own budget, and so would a fitted scaler.

    Args:
        epsilon: The budget of one fit.
        delta: By default 1e-5, or less from 100,000 units on.
        classes: The classes, if they are public.
        unit: The column of `X`, by name or place, that identifies the person behind each row. It is
            never a feature.
        schema: A manifest of what is public about the columns.
        model: A model's name, as for `train`. By default it suits the data, as do the next four.
        epochs: Passes over the data.
        batch_size: The expected number of units in a step.
        lr: The peak learning rate.
        max_grad_norm: The bound on one unit's gradient.
        rows_per_unit: The most rows that a sampled unit gives.
        random_state: Fixes the initial weights.
        noise_seed: Fixes the noise, for tests.
    """

    _task = "classify"

    def __init__(
        self,
        epsilon: float = 3.0,
        *,
        delta: float | None = None,
        classes: Sequence[Any] | None = None,
        unit: str | int | None = None,
        schema: Mapping[Any, Any] | None = None,
        model: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        max_grad_norm: float | None = None,
        rows_per_unit: int = 8,
        random_state: Any = None,
        noise_seed: int | None = None,
    ) -> None:
        super().__init__(
            epsilon, delta=delta, unit=unit, schema=schema, model=model, epochs=epochs,
            batch_size=batch_size, lr=lr, max_grad_norm=max_grad_norm,
            rows_per_unit=rows_per_unit, random_state=random_state, noise_seed=noise_seed,
        )  # fmt: skip
        self.classes = classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on the few dozen rows of scikit-learn's checks
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Trains privately, and sets `epsilon_`.

        Args:
            X: An array or a DataFrame, [rows, columns].
            y: The targets, [rows].
            groups: A person's id for each row, in place of `unit`.

        Returns:
            The estimator.

        Raises:
            ValueError: The data cannot be used, or has too few units to learn its classes or range.
        """
        check_classification_targets(y := _targets(self, y, None))
        kind = str if y.dtype.kind in "OUS" else np.int64
        classes = (
            None
            if self.classes is None
            else np.unique(np.asarray(self.classes).astype(kind)).tolist()
        )
        found = np.array(self._fit(X, y.astype(kind), groups, classes=classes).classes)
        self.classes_ = found.astype(
            object if y.dtype.kind == "O" else found.dtype if kind is str else y.dtype
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities [rows, classes] for `X`, in the order of `classes_`."""
        return self._answers(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row of `X`."""
        best = self._answers(X).argmax(1)
        return self.classes_[best]


class PrivateRegressor(RegressorMixin, _Private):
    """As PrivateClassifier, for a number. Its range is learnt unless `schema` is a manifest with
    a `target_range`.

    Args:
        epsilon: The budget of one fit.
        delta: By default 1e-5, or less from 100,000 units on.
        unit: The column of `X`, by name or place, that identifies the person behind each row. It is
            never a feature.
        schema: A manifest of what is public about the columns.
        model: A model's name, as for `train`. By default it suits the data, as do the next four.
        epochs: Passes over the data.
        batch_size: The expected number of units in a step.
        lr: The peak learning rate.
        max_grad_norm: The bound on one unit's gradient.
        rows_per_unit: The most rows that a sampled unit gives.
        random_state: Fixes the initial weights.
        noise_seed: Fixes the noise, for tests.
    """

    _task = "regress"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Trains privately, and sets `epsilon_`.

        Args:
            X: An array or a DataFrame, [rows, columns].
            y: The targets, [rows].
            groups: A person's id for each row, in place of `unit`.

        Returns:
            The estimator.

        Raises:
            ValueError: The data cannot be used, or has too few units to learn its classes or range.
        """
        self._fit(X, _targets(self, y, np.float64), groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A number for each row of `X`."""
        return self._answers(X)
