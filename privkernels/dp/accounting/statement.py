"""The guarantee in plain words."""

import math

from .ledger import Accountant

UNITS = {"row": "one row of the data set", "person": "one unit, with all its rows"}
CAVEATS = {
    "trusted": (
        "The run was started with trust_loop=True. What the engine could not check rests on its "
        "author's word."
    ),
    "other_people": (
        "A run was started with other_people=True. Whatever its initial weights had spent is not "
        "counted, on its author's word that they were trained on other people."
    ),
    "public_teacher": (
        "A student was trained with --public-teacher. Its teacher counts as public, on its "
        "author's word that it learnt nothing from these people."
    ),
    "pdsgd": "The initial weights were trained by PD-SGD, whose ε composes with no other.",
    "skipped": (
        "Batches were drawn and never stepped on. If that depended on their content, ε does not "
        "hold."
    ),
    "identity": (
        "Some batches reached the model without their identity (they were tokenised in the loop, "
        "went through NumPy, or came from elsewhere). They were matched to the draws by size, and "
        "checked from the model's inputs on: mixing or padding before that was not checked."
    ),
    "exported": (
        "The loop had values of its batches in lists or arrays. What it computed from those was "
        "not checked."
    ),
    "replay": (
        "The loop could not be replayed in full, so only the model is known to keep rows apart."
    ),
    "padding": (
        "It could not be confirmed that the padded length has no effect, since the collator draws "
        "random numbers or the loop builds values from that length."
    ),
    "size": "It could not be confirmed that the loss is the mean or the sum that was declared.",
    "rounding": (
        "The loss was averaged in half precision, where one record can change the rounding of all "
        "the others' gradients. That is not charged."
    ),
    "evaluated": (
        "The run was evaluated on rows or units that it also trained on. Those scores have no "
        "noise, and are not covered."
    ),
    "unsampled": (
        "Some steps took batches that the private loader had not freshly drawn. They are charged "
        "without amplification, and assume that no record stands twice in a step."
    ),
}
CORRELATED = (
    "The noise is correlated across steps, and each unit has one secret place in every epoch. The "
    "data set must keep its order throughout. ε is a Monte Carlo bound, whose chance of failing "
    "is in δ."
)


def rounded_up(value: float, digits: int) -> str:
    return f"{math.ceil(round(value * 10**digits, 6)) / 10**digits:g}" if value < math.inf else "∞"


def attack(success: float, unit: str) -> str:
    return (
        f"someone who holds the model, knows all the other data, and must guess at even odds "
        f"whether a given {unit} was used, is right at most {rounded_up(100 * success, 2)}% of the "
        "time."
    )


def statement(accountant: Accountant, delta: float) -> str:
    epsilon, unit, steps = accountant.get_epsilon(delta), accountant.unit or "row", len(accountant)
    budget = f"ε = {rounded_up(epsilon, 3)}, δ = {delta:g}"
    guarantee = (
        f"After {steps:,} step{'s' * (steps != 1)}, the weights and the optimizer's state are "
        f"differentially private with {budget}, for adding or removing {UNITS[unit]}."
    )
    if unit == "row":
        guarantee += " A person with several rows is protected less."
    else:
        guarantee += " A unit is a person, or whatever else shares an id in `units`."
    guarantee += " In plain words: " + attack(
        accountant.attack_success(), "row" if unit == "row" else "unit"
    )
    if epsilon == math.inf:
        guarantee = f"No guarantee: a step was taken with no noise, or next to none ({budget})."
    if "seeded" in accountant.caveats:
        guarantee = (
            "No guarantee: this run is not private, since its noise came from a seed, and whoever "
            f"knows the seed can remove it. With secret noise it would be as follows. {guarantee}"
        )
    assumptions = [
        f"The number{' of rows is' if unit == 'row' else 's of rows and units are'} public, as are "
        "the settings, any preprocessing and any evaluation data.",
        "ε includes the earlier private runs of which a record was found. Apart from those, the "
        "initial weights count as public."
        if accountant.has_inherited()
        else "No record of earlier private steps was used, so the initial weights count as public.",
        "Nothing else that the loop computes from the data is shown or acted on: no loss, no batch "
        "size, no refusal. Other runs on the same data, as for tuning, spend their own ε.",
        "Each unit's gradient depends on its own rows alone. That was checked on some steps.",
        *([CORRELATED] if accountant.runs else []),
        *(text for name, text in CAVEATS.items() if name in accountant.caveats),
    ]
    return "\n- ".join([f"{guarantee}\n\nAssumptions:", *assumptions])
