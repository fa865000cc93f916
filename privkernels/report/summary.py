"""A report's first screen, for a reader who must decide whether the model may be released.

It is made from config.json and metrics.json alone.
"""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ..data.manifest import ONLY_TEXT, UNUSED
from ..dp.accounting.attacks import attack_curve
from ..dp.accounting.statement import CAVEATS, rounded_up
from . import plots
from .page import Page

Content = dict[str, Any]
MOST_NAMED = 20
VACUOUS = 20  # an ε


def _listed(names: Sequence[object]) -> str:
    shown = [f"“{name}”" for name in names[:MOST_NAMED]]
    shown += [f"{len(names) - MOST_NAMED:,} more"] if len(names) > MOST_NAMED else []
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _percent(share: float) -> str:
    return f"{rounded_up(100 * share, 1 if share >= 0.01 else 2)}%"


def _unit(settings: Content) -> str | None:
    return settings.get("manifest", {}).get("unit")


def data(settings: Content, metrics: Content) -> str:
    """Describes the training data, with as much of its size as the noised count tells."""
    sizes = []
    for key, things in (("train_examples", "records"), ("train_units", "people")):
        if key in metrics:
            ends = metrics.get(f"{key}_interval")
            count = "{:,} to {:,}".format(*ends) if ends else f"{metrics[key]:,}"
            sizes.append(f"{count} {things}")
    source = PurePath(settings["data"]).name
    source = "data given in Python" if source == "(given in Python)" else source
    return f"{' of '.join(sizes) or 'records'} from {source}"


def _prediction(settings: Content) -> str:
    manifest = settings.get("manifest", {})
    if manifest.get("task") == "language":
        return "The model continues a text, or answers in a chat."
    if "classes" not in settings:
        return "The model learns to describe images, or to fill in their hidden parts."
    rules, classes = manifest.get("columns", {}), settings.get("class_names") or settings["classes"]
    used = [name for name, rule in rules.items() if rule not in UNUSED]
    target = f"“{manifest['label']}”" if rules and manifest.get("label") else "a label"
    if manifest.get("task") == "regress":
        kind = "a number"
    else:
        kind = f"{'any' if manifest.get('task') == 'multilabel' else 'one'} of {_listed(classes)}"
    if shape := settings["input_shape"]:
        inputs = f"{'an image' if len(shape) == 3 else 'an array'} of shape {tuple(shape)}"
    else:
        inputs = "a text"
    if used:
        texts = "text in the " if ONLY_TEXT in rules.values() else ""
        inputs = f"the {texts}column{'s' * (len(used) > 1)} {_listed(used)}"
    unused = [name for name, rule in rules.items() if rule in UNUSED]
    return f"The model predicts {target} ({kind}) from {inputs}." + (
        f" It does not see {_listed(unused)}." if unused else ""
    )


def _protected(settings: Content) -> str:
    if unit := _unit(settings):
        by = "an id" if unit == "unit" else f"a value of “{unit}”"
        return f"Each person is protected, with all their records: those that share {by}."
    if "classes" not in settings and settings.get("task") != "language":
        return "Each image is protected by itself, with any captions that it has."
    return "Each record is protected by itself. A person with several records is protected less."


def _guarantee(settings: Content, metrics: Content) -> str:
    thing = "person" if _unit(settings) else "record"
    change = "Replacing" if settings["method"] == "pdsgd" else "Adding or removing"
    budget = f"ε = {rounded_up(metrics['epsilon'], 3)} and δ = {metrics['delta']:g}"
    if metrics["epsilon"] > VACUOUS:
        return f"Differential privacy with {budget}. So large an ε gives almost no protection."
    return (
        f"Differential privacy with {budget}. {change} one {thing} makes no outcome more than "
        f"{rounded_up(math.exp(metrics['epsilon']), 1)} times as likely, but for a chance of δ."
    )


def _earlier(settings: Content, metrics: Content) -> str:
    total = f"ε = {rounded_up(metrics['epsilon'], 3)}"
    if inherited := metrics.get("inherited_epsilon"):
        found = (
            f"{total} is the total. It includes the earlier private runs that the initial weights "
            f"or a teacher came from, which alone had spent ε = {rounded_up(inherited, 3)}."
        )
    elif settings.get("other_people"):
        found = f"{total} is for this run. Its author states that earlier ones used other people."
    else:
        found = f"No earlier private run of these weights was found, so the total is {total}."
    return found + " It includes the search for the learning rate." * ("search" in settings)


def curve_of(metrics: Content) -> list[list[float]]:
    """The bound on an attack's ROC curve. A run that stored none, as PD-SGD's, gets the looser one
    that (ε, δ) implies."""
    return metrics.get("attack_curve") or attack_curve([metrics["epsilon"]], [metrics["delta"]])


def most_found(metrics: Content) -> dict[float, float]:
    """The bound on an attacker's true-positive rate, by the false-positive rate."""
    return {point[0]: point[1] for point in curve_of(metrics)}


def success_of(metrics: Content) -> float:
    loose = 1 - (1 - metrics["delta"]) / (1 + math.exp(min(metrics["epsilon"], 100)))
    return metrics.get("attack_success", loose)


def attacker(settings: Content, metrics: Content) -> str:
    found, thing = most_found(metrics), "person" if _unit(settings) else "record"
    return (
        f"In plain words: someone who holds the model and knows all the other data tries to tell "
        f"whether a given {thing} was used. If they wrongly flag 1% of those that were not, they "
        f"find at most {_percent(found[0.01])} of those that were, and at 0.1% at most "
        f"{_percent(found[0.001])}. At even odds they guess right at most "
        f"{_percent(success_of(metrics))} of the time."
    )


def _not_covered(settings: Content, metrics: Content) -> list[str]:
    public = "the names of files and columns, the settings, any schema"
    if not settings.get("preparation"):
        public += ", the number of records, the set of labels"
    found = [
        "Other runs on the same people, as for trying settings. Each spends its own ε, and "
        "“privkernels compare” adds them up.",
        f"What counts as public: {public}, and whatever any pretrained weights reveal.",
        "The folder private/, the terminal's output and error messages, which may quote the data.",
        "What is true of many people. The model learns that, and it can be used to guess about "
        "anyone.",
    ]
    if "test_examples" in metrics and not metrics.get("scores_mu"):
        found.append("The test data. Any scores on it below are exact, and have no protection.")
    if settings.get("public_teacher"):
        found.append("Whatever the teacher reveals about these people. It was declared public.")
    caveats = settings.get("earlier", {}).get("caveats", ())
    return found + [f"Of earlier runs: {CAVEATS[name]}" for name in caveats if name in CAVEATS]


def first_screen(
    page: Page, settings: Content, metrics: Content, made: str, uncovered: Sequence[str]
) -> None:
    version = settings["privkernels_version"]
    answers: dict[str, str | list[str]] = {
        "When it was made": f"On {made} (UTC), by privkernels {version}, which trained on "
        f"{data(settings, metrics)}.",
        "What is predicted": _prediction(settings),
    }
    if not metrics["private"]:
        page.notice("Privacy guarantee", metrics["guarantee"], good=False)
        page.answers(answers | {"Who is protected": "No one has a guarantee with an ε."})
        return
    answers |= {
        "Who is protected": _protected(settings),
        "The guarantee": _guarantee(settings, metrics),
        "Earlier runs": _earlier(settings, metrics),
        "What an attacker gains": attacker(settings, metrics),
        "What is not covered": [*_not_covered(settings, metrics), *uncovered],
    }
    page.answers(answers)
    page.notice("The statement in full", metrics["guarantee"], good=metrics["epsilon"] <= VACUOUS)


def attacks(page: Page, metrics: Content) -> None:
    curve = curve_of(metrics)
    page.figure("The most that any attack can find", plots.attack_bound(curve))
    page.text(
        "An attack flags those whom it takes to be in the training data. The bound holds for every "
        "attack, and real ones usually find far less. Without the model, an attacker could do no "
        "better than chance. The left end matters most: there a few are named with confidence."
    )
    rows = [
        {
            "wrongly flagged (false positives)": f"{100 * false:g}%",
            "found at most (true positives)": _percent(true),
            "times chance": rounded_up(true / false, 1),
        }
        for false, true in curve
        if false in (0.0001, 0.001, 0.01, 0.1)
    ]
    page.grid("", rows)
