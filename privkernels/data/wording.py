"""Heuristics for whether a column's name, or its distinct values, identify people."""

import functools
import re
from collections.abc import Sequence

from .tables.cells import normal

# With "number" or alone, these may be a count.
COUNTED = "child|household|family|guest|passenger|visitor|resident|dependent|contact|staff"
STAFF = (
    "doctor|physician|clinician|surgeon|therapist|nurse|teacher|instructor|agent|manager|supervisor"
    "|officer|annotator"
)
ROLES = (
    "patient|pat|pt|customer|cust|person|individual|user|usr|subject|subj|member|mbr|client|account"
    "|acct|participant|respondent|employee|emp|worker|student|pupil|learner|author|writer|reviewer"
    "|speaker|caller|sender|recipient|player|driver|rider|donor|borrower|applicant|candidate|tenant"
    "|subscriber|buyer|shopper|owner|holder|cardholder|policyholder|beneficiary|insured"
    "|claimant|payee|voter|citizen|taxpayer|inmate|offender|defendant|victim|volunteer|athlete"
    "|attendee|enrollee|mother|father|spouse|guardian|patienten|kunde|kunden|mitarbeiter|paciente"
    f"|cliente|usuario|utilisateur|{STAFF}|{COUNTED}"
)
EVENTS = "visit|encounter|admission|stay|case|record|session|conversation"
IDS = "id|ids|idx|identifier|uuid|guid|uid|hash|pseudonym"
NUMBERS = "key|no|nr|nbr|num|number|nummer|ref|index|sk|token|#"  # which have other meanings too
NAMES = "names?|nm|nom|nombre"
NAME_PARTS = "first|last|full|given|family|middle|maiden|sur|fore|nick|screen|vor|nach|f|l"
# Words that change nothing, as in customer_unique_id, or in a join's patient_id_x and name.1.
FILLERS = (
    "x|y|s|left|right|old|new|the|unique|pseudo|anon|anonymous|anonymi[sz]ed|hashed|masked"
    "|encrypted|master|global|internal|external|legal|raw|clean|orig|original|meta|metadata|fk|pk"
)
# These say something about an id without giving it, as in has_ssn and patient_id_type.
ABOUT = re.compile(
    r"^(has|have|had|is|was|n|num|count|same|valid|missing)_|_(type|kind|count|len|length|flag"
    "|status|source|domain|date|verified|valid|missing|present|provided|known|match|changed?)$"
)
THINGS = re.compile(
    "post|zip|plz|area|region|place|city|town|county|country|state|district|street|location|site"
    "|store|shop|diag|icd|proc|drug|medic|product|item|sku|article|model|gene|categor|type|class"
    "|group|code|status|segment|level|tier|grade|plan|brand|compan|employer|merchant|vendor|supplier"
    "|school|universit|college|course|hospital|station|airport|flight|route|branch|depart|dept|team"
    "|title|occupation|industry|species|breed|colou?r|campaign|channel|device|batch|invoice|ticket"
    "|movie|song|album|condition|disease|reason|event|neighbo|role|language|race|gender|special"
    "|topic|intent|educ|food|hotel|restaurant|business|project|program|service|facility|user_agent"
    "|(^|_)(ward|part|job|room|bed|lot|unit|test|lab|file|app|game|book|dx|cpt|order|sex|age|clinic)"
    r"s?(_|$)"
)
# The patterns match what `words` gives.
PERSONS_NUMBER = re.compile(
    rf"(^|_)(({ROLES})_?({IDS})|id_?(of_)?({ROLES})|mrn|ssn|usubjid|iban|national_?id)(_|$)"
    rf"|(^|_)(?!{COUNTED})({ROLES}|nhs|passport|medical_?record|social_?security)_?({NUMBERS})"
    rf"(_({IDS}))?$"
)
PERSONS_NAME = re.compile(
    rf"(^|_)(({ROLES})_?(({NAME_PARTS})_?)?({NAMES})|({NAME_PARTS})_?(names?|nm))(_|$)"
    rf"|^({NAMES})(_(of_)?({ROLES}|{NAME_PARTS}))?$"
)
PERSONS_ADDRESS = re.compile(rf"(^|_)(({ROLES})_?e_?mail|e_?mail_?addr(ess)?)$")
# These may also head a few categories, as patient does in and out, or a flag.
MAYBE_PERSONS = re.compile(
    rf"^(({ROLES})(_?(code|cd|{NUMBERS}))?|e_?mail|(tele)?phone(_?({NUMBERS}))?|mobile|login|[peu]id"
    rf"|(id|uuid|guid)(_({NUMBERS}))?|nhs|apellido"
    rf"|({EVENTS})_?({IDS}|{NUMBERS}))$"
)
# These say nothing if they head numbers, as years_customer does, or beside a word for a thing.
MAYBE_PERSONS_IN_WORDS = re.compile(rf"(?<!_of)(?<!_to)(?<!_per)_({ROLES})$|_by$|^assigned_to$")
SOME_ID_OF_A_PERSON = re.compile(rf"(^|_)({ROLES})_.*_({IDS})$")

# With one digit, these are levels, as the tumour stage pT2 is.
RANKED = f"pt|sub|manager|officer|nurse|teacher|supervisor|{COUNTED}"
PERSONS_CODE = rf"(?!(?:{RANKED}).?\d(?!\d))({ROLES}|mrn|sub)[-_ ]?(id|no)?[-_ #=]*\d+"
CODE_IN_A_PATH = re.compile(rf"(?<![a-z]){PERSONS_CODE}")
PERSONAL_VALUE = re.compile(rf"[^@ ]+@[^@ ]+\.[a-z]+|\d{{3}}-\d\d-\d{{4}}|{PERSONS_CODE}")
RANDOM_ID = re.compile(r"\{?[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}\}?|(?=.*[a-f])[\da-f]{12,}")
SERIAL = re.compile(r"([a-z]{1,4})[-_ ]?(\d[-\d]*)")
FULL_NAME = re.compile(r"[^\W\d]([^\W\d]|['-])+,? ([^\W\d]\.? )?[^\W\d]([^\W\d]|['-])+")
FEWEST_OF_A_SHAPE, FEWEST_SHORT_SERIALS = 30, 500  # fewer may well be categories
TITLES = ("dr", "mr", "mrs", "ms", "miss", "prof", "herr", "frau")
# For Arrow: capitalised words in a row, or one after a title; and addresses, handles and user_17.
NAME_IN_PROSE = (
    rf"(\b(?i:{'|'.join(TITLES)})\.?|\p{{Lu}}[\pL'-]+,?( \p{{Lu}}\.?)?)( \p{{Lu}}[\pL'-]+)+"
)
ID_IN_PROSE = rf"\S*@\S+|\b\d{{3}}-\d\d-\d{{4}}\b|\b(?i:{ROLES}|mrn)[-_#]?(?i:id|no)?[-_#]?\d\d+"
COMMON_NAMES = (
    "aaron adam ahmed aisha alan alex alexander ali alice amanda amy ana andrea andreas andrew "
    "angela ann anna anne anthony antonio ashley barbara ben benjamin betty bob brian carla "
    "carlos carmen carol catherine charles chris christopher claire daniel david deborah diana "
    "donald donna edward elena elizabeth emily emma eric eva fatima francisco frank fred gary "
    "george giovanni giuseppe hannah hans helen henry hiroshi hugo ian isabel ivan jack jacob "
    "james jan jane jason jean jeffrey jennifer jessica joe john jonathan jose josé joseph joshua "
    "juan julia julie karen kate kenneth kevin kimberly laura lauren liam linda lisa luca lucas "
    "lucy luis manuel marco margaret maria marie mark martin mary matthew melissa michael "
    "michelle mike mohamed mohammed muhammad nancy nicholas nicole noah olga oliver olivia omar "
    "patricia patrick paul pedro peter pierre priya rachel rahul raj rebecca richard robert ryan "
    "sam samuel sandra sara sarah scott sofia sophie stefan stephanie stephen steven susan thomas "
    "timothy tom wei william yuki"
)
GIVEN_NAMES = frozenset(COMMON_NAMES.split())


def _own_name(header: str) -> str:
    """The header without the step that scikit-learn puts before it, as in num__patient. In a
    flattened nested field such as product__name, the first part is kept."""
    step, _, own = normal(header).strip("_").rpartition("__")
    if not step or re.search(rf"(^|_)({ROLES}|{EVENTS})s?(_|$)", step):
        return normal(header)
    names_thing = THINGS.search(step) and "categor" not in step
    if names_thing and re.fullmatch(f"{IDS}|{NUMBERS}|{NAMES}|code", own):
        return normal(header)
    return own


@functools.lru_cache(maxsize=2**12)
def _all_words(header: str) -> str:
    found = re.findall(r"[^\W\d_]+|#", _own_name(header))
    return "_".join(word for word in found if not re.fullmatch(FILLERS, word))


def words(header: str) -> str:
    """The header's meaningful words, in lower case and joined by _. Empty if it only describes an
    id, as has_ssn does."""
    return "" if ABOUT.search(found := _all_words(header)) else found


def _names_things(header: str) -> bool:
    return bool(THINGS.search(_all_words(header)))


def is_persons_number(header: str) -> bool:
    return bool(PERSONS_NUMBER.search(words(header)))


def is_persons_name(header: str) -> bool:
    return bool(PERSONS_NAME.search(words(header)))


def names_people(header: str) -> bool:
    """Whether the header alone says that the column identifies people."""
    if _own_name(header) == "id" or PERSONS_ADDRESS.search(words(header)):
        return True
    return is_persons_number(header) or is_persons_name(header)


@functools.lru_cache(maxsize=2**12)
def may_name_people(header: str, *, by_numbers: bool = False) -> bool:
    """Whether the header suggests people, given that the column holds more than a few texts, or
    with `by_numbers` integers."""
    own = words(header)
    if names_people(header) or MAYBE_PERSONS.match(own):
        return True
    in_words = not by_numbers and MAYBE_PERSONS_IN_WORDS.search(own)
    return bool(in_words or SOME_ID_OF_A_PERSON.search(own)) and not _names_things(header)


def names_subjects(header: str) -> bool:
    """Whether the header suggests those whom records are usually about, unlike staff, visits and
    accounts."""
    other = re.search(rf"{STAFF}|^({EVENTS}|account|acct|({IDS})(_({NUMBERS}))?$)", words(header))
    return may_name_people(header) and not other


def may_count_people(header: str) -> bool:
    return bool(re.fullmatch(rf"({COUNTED})(_?({NUMBERS}))?", words(header)))


def _most(pattern: re.Pattern[str], values: Sequence[str], share: float = 0.8) -> bool:
    return sum(bool(pattern.fullmatch(value.lower())) for value in values) > share * len(values)


def are_personal(values: Sequence[str]) -> bool:
    """Whether most values identify people under any header, as e-mail addresses and user_17 do."""
    return _most(PERSONAL_VALUE, values, 0.5)


def _is_name(value: str) -> bool:
    parts = re.findall(r"\w+", value.lower())
    titled = len(parts) > 1 and parts[0] in TITLES
    known = titled or not GIVEN_NAMES.isdisjoint(parts[:2])
    return known and len(parts) <= 4 and all(map(str.isalpha, parts))


def are_names(header: str, values: Sequence[str]) -> bool:
    """Whether the values are people's names. Either many hold a common given name, or most look
    like full names and they are numerous or under a header such as name."""
    if _names_things(header):
        return False
    known = sum(map(_is_name, values))
    if known >= max(2, len(values) / 5):
        return True
    headed = len(values) > 5 and re.search(rf"(name|(^|_)({NAMES}))(_|$)", words(header))
    many = sum(map(str.istitle, values)) >= max(FEWEST_OF_A_SHAPE, 0.8 * len(values))
    return bool(headed or many) and _most(FULL_NAME, values)


def are_codes(header: str, values: Sequence[str]) -> bool:
    """UUIDs, hashes, or serial numbers with one prefix."""
    if len(values) < FEWEST_OF_A_SHAPE or _names_things(header):
        return False
    serials = [found for value in values if (found := SERIAL.fullmatch(value.lower()))]
    if len(serials) > 0.9 * len(values) and len({found[1] for found in serials}) == 1:
        return len(values) >= FEWEST_SHORT_SERIALS or min(len(found[2]) for found in serials) > 2
    return _most(RANDOM_ID, values)
