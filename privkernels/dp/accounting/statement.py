"""The guarantee in plain words."""

import math

from .ledger import Accountant

UNITS = {"row": "one row of the data set", "person": "one unit, with all its rows"}
CAVEATS = {
    "trusted": (
        "The run was started with trust_loop=True. Where the engine could not check the loop, it "
        "assumed that each example's loss depends on that example alone."
    ),
    "other_people": (
        "A run was started with other_people=True. The ε of its initial weights is not counted, "
        "because they were declared to have been trained on other people's data."
    ),
    "public_teacher": (
        "A student was trained with --public-teacher. Its teacher counts as public, on its "
        "author's word that it learnt nothing from these people."
    ),
    "pdsgd": (
        "The initial weights were trained by PD-SGD, whose ε cannot be combined with this one."
    ),
    "skipped": (
        "Some batches were sampled but skipped without a step. If their content decided that, ε "
        "does not hold."
    ),
    "identity": (
        "Some of the model's inputs could not be traced to the private data loader, because they "
        "were tokenised in the loop, went through NumPy or came from elsewhere. They were "
        "matched to the sampled batches by size. Any mixing or padding that happened before they "
        "reached the model was not checked."
    ),
    "exported": (
        "The loop read values from its batches into lists or arrays. What it computed from them "
        "was not checked."
    ),
    "replay": (
        "The loop could not be replayed in full, so only the model was checked for mixing examples."
    ),
    "padding": (
        "It could not be confirmed that the padded length has no effect, since the collator draws "
        "random numbers or the loop builds values from that length."
    ),
    "size": "It could not be confirmed that the loss is the mean or the sum that was declared.",
    "rounding": (
        "The loss was averaged in half precision, where one record can change the rounding of "
        "all the others' gradients. ε does not account for that."
    ),
    "evaluated": (
        "The run was evaluated on rows or units that it also trained on. Those scores have no "
        "noise, and are not covered."
    ),
    "unsampled": (
        "Some steps used batches that were not freshly sampled by the private data loader. They "
        "are charged without amplification by sampling, and their ε assumes that no record "
        "appears twice in a step."
    ),
}
CORRELATED = (
    "The noise is correlated across steps, and each unit is used at the same secret step of "
    "every epoch. The data set must keep its order throughout. ε is a Monte Carlo bound, and its "
    "chance of failing is included in δ."
)


def rounded_up(value: float, digits: int) -> str:
    if value == math.inf:
        return "∞"
    return f"{math.ceil(round(value * 10**digits, 6)) / 10**digits:.15g}"


def attack(success: float, unit: str) -> str:
    return (
        "someone who holds the model, knows all the other data, and must guess whether a given "
        f"{unit} was used, when both answers are equally likely, is right at most "
        f"{rounded_up(100 * success, 2)}% of the time."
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
        "The guarantee does not cover anything else that the loop computes from the data, such "
        "as losses, batch sizes or error messages. Do not publish those, or let them steer the "
        "training. Other runs on the same data, including those for tuning, spend their own ε.",
        "Each unit's gradient depends on its own rows alone. That was checked on some steps.",
        *([CORRELATED] if accountant.runs else []),
        *(text for name, text in CAVEATS.items() if name in accountant.caveats),
    ]
    return "\n- ".join([f"{guarantee}\n\nAssumptions:", *assumptions])
