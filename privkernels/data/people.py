"""Columns that say whose a row is. Without --unit a private run protects single rows, and a value
that many rows share is published, so such a column needs the user's decision."""

import functools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from . import overlap
from .ids import named_units, units_of
from .manifest import Rule
from .tables.cells import Cells, normal
from .tables.table import typed

ROLES = (
    "patient|pat|pt|customer|cust|person|individual|user|subject|subj|member|client|account|acct"
    "|participant|respondent|employee|emp|worker|student|pupil|learner|author|writer|reviewer"
    "|speaker|caller|sender|visitor|guest|passenger|player|driver|donor|borrower|applicant"
    "|candidate|subscriber|buyer|shopper|owner|holder|cardholder|policyholder|beneficiary|resident"
    "|voter|child|household|patienten|kunde|kunden|paciente|cliente|usuario|utilisateur"
)
STAFF = "doctor|physician|clinician|nurse|teacher|agent|contact"
NUMBERS = "id|identifier|key|no|nr|nbr|num|number|nummer|uuid|guid|hash|ref|#"
# The patterns match a column's name in lower case, with _ between its words.
PERSONS_NUMBER = re.compile(
    rf"(^|_)(({ROLES}|{STAFF})_?({NUMBERS})|id_?({ROLES})|mrn|ssn|usubjid|iban|national_?id"
    rf"|(nhs|passport|medical_?record|social_?security)_?({NUMBERS}))(_hash|_hashed)?$"
)
PERSONS_NAME = re.compile(
    rf"(^|_)(({ROLES}|{STAFF})(_?s)?_?(name|e_?mail)|name_of_({ROLES})|e_?mail_?address"
    r"|(first|last|full|given|family|middle|maiden|sur|fore|nick|screen|vor|nach)_?name)$"
)
# These may also head a few categories, as patient does in and out, or a flag.
MAYBE_PERSONS = re.compile(
    rf"^(({ROLES})(_?code)?|e_?mail|(tele)?phone(_?({NUMBERS}))?|mobile|login|[peu]id|uuid|guid|nhs"
    rf"|nom|nombre|apellido|(visit|encounter|admission|stay|case|record|session|conversation)_?"
    rf"({NUMBERS}))$"
)
MOST_CATEGORIES = 5  # under such a name
PERSONAL_VALUE = rf"^([^@ ]+@[^@ ]+\.[a-z]+|\d{{3}}-\d\d-\d{{4}}|({ROLES}|mrn)[-_ #]*\d+)$"
SERIAL_VALUE, FEWEST_SERIALS = r"^(?P<prefix>[a-z]{1,4})[-_ ]?\d[-\d]*$", 500
THINGS = re.compile(
    "post|zip|plz|area|region|place|city|ward|site|store|shop|diag|icd|proc|drug|product|item|sku"
    "|article|part|model|gene|categor|type|class|group|code"
)


@functools.lru_cache(maxsize=2**12)
def _words(name: str) -> str:
    return re.sub(r"[^\w#]+", "_", normal(name)).strip("_")


def is_persons_number(name: str) -> bool:
    return bool(PERSONS_NUMBER.search(_words(name)))


def names_people(name: str) -> bool:
    """By the header alone, which is public."""
    words = _words(name)
    return words in ("id", "name") or is_persons_number(name) or bool(PERSONS_NAME.search(words))


@functools.lru_cache(maxsize=2**12)
def may_name_people(name: str) -> bool:
    return names_people(name) or bool(MAYBE_PERSONS.match(_words(name)))


def _rows_per_id(cells: Cells) -> np.ndarray:
    digests, named = units_of(cells)
    return np.unique(digests[cells.codes[named[cells.codes]]], return_counts=True)[1]


def _looks_personal(name: str, cells: Cells) -> bool:
    if names_people(name):
        return True
    if len(cells) <= MOST_CATEGORIES:
        return False
    some = Cells(cells.distinct[:FEWEST_SERIALS])
    if may_name_people(name):
        spaces = pc.count_substring(some.spelled, " ").to_numpy()
        return np.median(spaces) < 3 and not (some.values(None) % 1 > 0).any()
    if not cells.is_text:
        return False
    if pc.match_substring_regex(some.keys, PERSONAL_VALUE).true_count > len(some) / 2:
        return True
    if len(some) < FEWEST_SERIALS or THINGS.search(normal(name)):
        return False
    prefixes = pc.extract_regex(some.keys, SERIAL_VALUE).drop_null().field("prefix")
    return len(prefixes) > 0.9 * len(some) and len(prefixes.unique()) == 1


def _open(columns: Mapping[str, Cells], rules: Mapping[str, Rule]) -> list[str]:
    decided = {normal(name) for name, rule in rules.items() if rule != "auto"}
    return [n for n, cells in columns.items() if n not in decided and _looks_personal(n, cells)]


def undecided(columns: Mapping[str, Cells], rules: Mapping[str, Rule]) -> list[str]:
    """The columns that look like people's ids, repeat, and have no rule. Only a refusal may come of
    this, since it looks at every cell."""
    found = [n for n in _open(columns, rules) if _rows_per_id(columns[n]).max(initial=0) > 1]
    for name in filter(is_persons_number, columns):
        if len(_rows_per_id(columns[name])) == len(columns[name].codes):
            # Each row has a person's number of its own, so equal names are namesakes'.
            return [name for name in found if not _words(name).endswith("name")]
    return found


def refuse_shared(
    train: Mapping[str, Cells], test: Mapping[str, Cells], rules: Mapping[str, Rule]
) -> None:
    """Without a unit. People may share a name, and each file may count its own rows as id."""
    for name in _open({name: own for name, own in train.items() if name in test}, rules):
        if name != "id" and not _words(name).endswith("name"):
            overlap.refuse_shared_people(named_units(train[name]), named_units(test[name]), name)


def id_columns(records: Sequence[Mapping[str, object]]) -> dict[str, Cells]:
    """Of records that name their own fields, in lower case."""
    names = sorted(filter(may_name_people, {name for record in records for name in record}))
    return {name: Cells(typed([record.get(name) for record in records])) for name in names}


def refuse_undecided(where: object, names: Sequence[str], *, takes_unit: bool = True) -> None:
    if not names:
        return
    name = min(names, key=lambda name: not is_persons_number(name))
    remedy = f"pass --unit {name!r} (unit= in Python)" if takes_unit else "keep one record of each"
    raise ValueError(
        f"{where}: {name!r} looks like a person's id, and repeats. To protect each person, "
        f"{remedy}. If it names no person, or single records are what you mean to protect, give it "
        f'a rule in --schema FILE, such as {{"{name}": "ignore"}}'
    )
