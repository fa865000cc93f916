"""People's ids in the DataFrame that a calling scikit-learn pipeline was given. Its transformers
may drop, rename or encode them before a private estimator sees the rows."""

import traceback
from typing import Any

import numpy as np
from pandas.api.types import infer_dtype

from ..data import wording
from ..data.ids import splits, units_of
from ..data.tables.cells import Cells, normal
from ..data.tables.table import Table, from_python


def _without_step(name: str) -> str:
    return name.split("__")[-1]


def _columns(frame: Any) -> dict[str, Any]:
    """A DataFrame's columns, and the named levels of its index."""
    found = {normal(name): own for name, own in frame.items()}
    for level, name in enumerate(frame.index.names):
        if name is not None:
            found[normal(name)] = frame.index.get_level_values(level).to_series()
    return found


class Pipeline:
    """The scikit-learn pipeline that is fitting the estimator, found on the call stack. `given` has
    the columns of its input, and is empty if there is no pipeline."""

    def __init__(self, X: Any, table: Table) -> None:
        self._table = table
        self.given: dict[str, Any] = {}  # Series, by their names
        # A search, a calibration or bagging within the pipeline hands on other rows than it got.
        self.same_rows = True
        for frame, _ in traceback.walk_stack(None):
            names = frame.f_locals if frame.f_globals.get("__name__") == "sklearn.pipeline" else {}
            if "X" not in names:
                continue
            self.same_rows &= names.get("Xt") is X
            X = names["X"]  # which an outer pipeline has handed to this one
            if hasattr(X, "iloc") and X.ndim == 2:
                self.given |= _columns(X)

    def _require_same_rows(self, unit: str) -> None:
        if not self.same_rows:
            raise ValueError(
                f"the pipeline drops or changes {unit!r}, and the estimator around this one picks "
                "its own rows, so their people are not known. Put the whole pipeline inside that "
                "estimator, or pass the column through unchanged"
            )

    def _cells(self, name: str) -> Cells:
        return from_python("X", {"": self.given[name]}).cells("")

    def _passed_as(self, name: str) -> str | None:
        return next((own for own in self._table.spellings if _without_step(own) == name), None)

    def _passes(self, name: str) -> bool:
        """Whether it has come through with its name, and as ids: a scaler makes fractions."""
        own = self._passed_as(name)
        return own is not None and not (self._table.cells(own).values(None) % 1 > 0).any()

    def hidden_ids(self) -> dict[str, Cells]:
        """The columns that may name people, by header or as texts, and did not get through."""
        return {
            name: self._cells(name)
            for name, values in self.given.items()
            if wording.may_name_people(name) or infer_dtype(values.to_numpy()) == "string"
            if not self._passes(name)
        }

    def follow(self, unit: str) -> str:
        """The name of the unit's column in the table, or its own if it is not there."""
        encoded = {f"{unit}_{normal(value)}" for value in self.given[unit].unique()}
        if encoded & {*map(_without_step, self._table.spellings)}:
            raise ValueError(
                f"the pipeline makes a column for each {unit}, and the columns' names are "
                "published. Drop that column from the pipeline, or pass it through"
            )
        if (name := self._passed_as(unit)) is None:
            self._require_same_rows(unit)
            self._table.index[unit] = self._cells(unit)
        return name or unit

    def ids(self, name: str) -> Cells:
        """The table's column, unless it gives one person several ids, as an encoder may. A pipeline
        that only merges ids may be mending their spelling."""
        passed, unit = self._table.cells(name), _without_step(name)
        if unit not in self.given:
            return passed
        given = self._cells(unit)
        before, after = (units_of(own)[0][own.codes] for own in (given, passed))
        if not self.same_rows and np.isin(after, before).all():
            return passed
        self._require_same_rows(unit)
        return given if splits(before, after) else passed
