"""People's ids in the DataFrame that a calling scikit-learn pipeline was given. Its transformers
may drop, rename or encode them before a private estimator sees the rows."""

import traceback
from typing import Any

from pandas.api.types import infer_dtype

from ..data import wording
from ..data.tables.cells import Cells, normal
from ..data.tables.table import Table, from_python


def _without_step(name: str) -> str:
    return name.split("__")[-1]


class Pipeline:
    """The one that is calling with `table`. If none is, nothing was `given`."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.given: dict[str, Any] = {}  # Series, by their names
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__") != "sklearn.pipeline":
                continue
            X: Any = frame.f_locals.get("X")
            if hasattr(X, "iloc") and X.ndim == 2 and len(X) == len(table):
                levels = X.index.to_frame()[[name for name in X.index.names if name is not None]]
                self.given |= {normal(name): own for name, own in [*X.items(), *levels.items()]}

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
            if wording.may_name_people(name) or infer_dtype(values) in ("string", "categorical")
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
            self._table.index[unit] = self._cells(unit)
        return name or unit

    def ids(self, name: str) -> Cells:
        """The table's column, unless it gives one person several ids, as a target encoder does.
        A pipeline that only merges ids may be mending their spelling."""
        passed = self._table.cells(name)
        if _without_step(name) not in self.given:
            return passed
        given = self._cells(_without_step(name))
        splits = len({*zip(given.codes, passed.codes, strict=True)}) > len({*given.codes})
        return given if splits else passed
