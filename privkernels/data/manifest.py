"""What is public about a data set. docs/data.md describes the file."""

import dataclasses
import itertools
import json
import math
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

Label = int | str
Rule = str | dict[str, Any]

VERSION = 1
REVISION = 1
SINCE_REVISION_1 = ("revision", "header", "copies", "sheet")
LARGEST_FILE = 2**26
MOST_CLASSES = 100_000
MOST_KNOTS = 1000
TASKS = ("classify", "multilabel", "regress", "language")
PLAIN_RULES = ("auto", "number", "category", "text", "identifier", "ignore")
ONLY_TEXT = "only text"  # the rule of a column that goes to a text model, and stands alone
UNUSED = ("identifier", "ignore")
RULES = (
    f"one of {', '.join(PLAIN_RULES)}, "
    f'{{"range": [LOW, HIGH]}} with or without "knots": [up to {MOST_KNOTS} rising numbers], '
    '{"dates": [FIRST, LAST]}, {"categories": [...]} or {"words": [...]}'
)


@dataclass(frozen=True)
class Manifest:
    """The public description of a data set. A field that is None has yet to be learnt from the
    data."""

    task: str | None = None
    label: str | None = None
    classes: list[Label] | None = None
    class_names: list[str] | None = None
    class_shares: list[float] | None = None
    target_range: list[float] | None = None
    unit: str | None = None
    size: int | None = None  # in units, with those that will be held out
    rows: int | None = None
    columns: dict[str, Rule] = field(default_factory=dict)
    header: list[str] | None = None  # the columns' names, for files that have none
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    multiline: bool | None = None
    copies: bool | None = None  # equal records are different people's
    images: str | None = None
    spent: dict[str, Any] | None = None  # by `describe`: mu, delta, and the unit that it protects
    version: int = VERSION  # 0 reads a table as the runs of format 1 did
    revision: int = REVISION  # of the readers, which decide a run's units and split
    borrowed: frozenset[str] = field(default=frozenset(), compare=False)  # columns, from a teacher

    @property
    def decisions(self) -> dict[str, Rule]:
        """The rules that the user gave for this data."""
        return {name: rule for name, rule in self.columns.items() if name not in self.borrowed}

    @property
    def possible_labels(self) -> list[str]:
        """The columns that `label` may name: itself, or each of its comma-separated parts."""
        return [self.label, *self.label.split(",")] if self.label else []

    def but(self, **changes: Any) -> "Manifest":
        return dataclasses.replace(self, **changes)

    def given(self, **settings: Any) -> "Manifest":
        """A copy with those of `settings` that are not None."""
        return self.but(**{name: value for name, value in settings.items() if value is not None})

    def with_header(self, columns: str | None) -> "Manifest":
        """A copy with the names that --columns lists, if it is given."""
        if columns is None:
            return self
        names = [name.strip() for name in columns.split(",")]
        if not _valid_setting("header", names):
            raise ValueError(f"--columns must give each column its own name, not {columns!r:.80}")
        return self.but(header=names)

    def content(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        del content["borrowed"]
        if not self.revision:  # a resumed run compares this with what it stored
            content = {k: v for k, v in content.items() if k not in SINCE_REVISION_1}
        return {"manifest": content.pop("version"), **content}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Manifest":
        """The inverse of `content`, for a manifest that a run stored."""
        content = {"revision": 0, **content}
        return cls(**{"version" if k == "manifest" else k: v for k, v in content.items()})


def _names(value: Any) -> bool:
    return bool(value) and all(isinstance(name, str | int | float) for name in value)


def _valid_rule(rule: Any) -> bool:
    match rule:
        case {"knots": _, "zeros": int() | float() as zeros}:
            return 0 <= zeros <= 0.99 and _valid_rule({k: rule[k] for k in rule if k != "zeros"})
        case {"range": ends, "knots": list() as knots} if len(rule) == 2:
            pieces = [{"range": [*pair]} for pair in itertools.pairwise(knots)]
            return (
                len(knots) != 1
                and len(knots) <= MOST_KNOTS
                and all(map(_valid_rule, [{"range": ends}, *pieces]))
            )
        case str():
            return rule in PLAIN_RULES
        case {"range": [int() | float() as low, int() | float() as high]}:
            return len(rule) == 1 and -1e300 < low < high < 1e300
        case {"dates": [str() as first, str() as last]}:
            try:
                return len(rule) == 1 and date.fromisoformat(first) < date.fromisoformat(last)
            except ValueError:
                return False
        case {"categories": list() as names} | {"words": list() as names}:
            return len(rule) == 1 and _names(names) and len(names) <= MOST_CLASSES
    return False


def _valid_setting(name: str, value: Any) -> bool:
    match name, value:
        case ("label" | "unit" | "sheet" | "encoding" | "images", str()):
            return True
        case ("multiline" | "copies", bool()):
            return True
        case ("task", str()):
            return value in TASKS
        case ("decimal", "point" | "comma") | ("dates", "day-first" | "month-first"):
            return True
        case ("size" | "rows", int()):
            return 2 <= value <= 10**12
        case ("classes" | "class_names", list()):
            return _names(value) and len(set(map(str, value))) == len(value) <= MOST_CLASSES
        case ("header", list()):
            names = {name.strip().casefold() for name in value if isinstance(name, str)}
            return len(names - {""}) == len(value) > 0
        case ("class_shares", list()):
            return all(isinstance(share, int | float) and 0 <= share <= 1 for share in value)
        case ("target_range", _):
            return _valid_rule({"range": value})
        case ("spent", {"mu": int() | float() as mu, "delta": int() | float() as delta}):
            return 0 <= mu < math.inf and 0 <= delta < 1 and "unit" in value
        case ("columns", dict()) | ("manifest", 1) | ("revision", int()):
            return True
    return False


def checked(content: Any, where: object) -> Manifest:
    """Validates a user's manifest, or a bare schema, which holds only the columns' rules."""
    if not isinstance(content, dict):
        raise ValueError(f"{where} must be a JSON object with a rule for each column that it names")
    if not isinstance(content.get("manifest"), int):
        content = {"columns": content}
    content = {name: value for name, value in content.items() if value is not None}
    for name, value in content.items():
        if not _valid_setting(name, value):
            raise ValueError(
                f"{where}: a manifest cannot have {name} = {value!r:.60}. `privkernels describe` "
                "drafts a valid one"
            )
    for name, rule in content.get("columns", {}).items():
        if not _valid_rule(rule):
            raise ValueError(f"{where}: the rule for {name} must be {RULES}")
    return Manifest.of(content).but(revision=REVISION)


def read(path: str) -> Manifest:
    try:
        with Path(path).expanduser().open("rb") as file:
            if len(text := file.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                raise ValueError("it is over the limit of 64 MB")
        return checked(json.loads(text), path)
    except RecursionError:
        raise ValueError(f"cannot read the schema {path}: it is nested too deeply") from None
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"cannot read the schema {path}: {error}") from error
