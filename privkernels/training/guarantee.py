"""A DP-SGD run's guarantee, in plain words."""

from ..dp.accounting.statement import CAVEATS, rounded_up
from ..runtime.paths import without_folders
from ..tasks.task import Task
from .config import PrivateConfig, StudentConfig
from .inheritance import starts_of
from .settings import DataSettings, ModelSettings, PrivacySettings, resolve


def guarantee(config: PrivateConfig, task: Task, epsilon: float, *, seeded: bool) -> str:
    """`seeded` says that this run's noise came from a seed, or that of its initial weights."""
    budget = f"ε = {rounded_up(epsilon, 3)}, δ = {config.delta:g}"
    if (shrink := resolve(PrivacySettings, config).simulate) > 1:
        return (
            "None. This run is not private: it is a TAN simulation, with the batch and the noise "
            f"of a private run divided by {shrink:g}."
        )
    if seeded:
        whose = "the noise in its initial weights" if config.noise_seed is None else "its noise"
        return (
            f"None. This run is not private: {whose} came from --noise-seed, and whoever knows "
            f"the seed can remove it. With secret noise it would have had {budget}."
        )
    name = resolve(DataSettings, config).unit or "unit"
    unit = config.record if task.units is None else f"all the records of one {name}"
    sentences = [f"Differential privacy with {budget}, for adding or removing {unit}."]
    if task.public:
        sentences.append(
            "The guarantee covers the model, the counts, labels and ranges that were learnt, and "
            "the scores on any data that the run held out. The column names and the schema count "
            "as public. It does not cover separate test data (--test-data, or the data's own "
            "test part), or error messages, which may quote your data."
        )
    else:
        sentences.append(
            "The number of records and the set of labels count as public, and held-out data is "
            "not protected."
        )
    if task.search:
        sentences.append("ε includes the search for the learning rate.")
    if isinstance(config, StudentConfig) and config.public_teacher:
        sentences.append(
            "The teacher was declared public by --public-teacher: whatever it reveals about these "
            "people is not covered."
        )
    sentences += _about_initial_weights(config, task)
    return " ".join([*sentences, "Each further run on the same data spends its own ε."])


def _about_initial_weights(config: PrivateConfig, task: Task) -> list[str]:
    names = [without_folders(own) for own in resolve(ModelSettings, config).starts]
    weights = starts_of(config).capitalize() + (f" from {' and '.join(names)}" if names else "")
    if config.other_people:
        return [
            (
                f"{weights} count as public, because they were declared to come from other "
                "people's data."
            )
        ]
    if (earlier := task.inherited) is None:
        return [f"{weights}, and all they reveal, count as public."]
    caveats = [text for name, text in CAVEATS.items() if name in earlier.caveats]
    return [
        f"{weights} had taken {len(earlier):,} private steps, which ε includes.",
        "Whatever else they reveal counts as public.",
        *(["The privacy statement of those steps says:", *caveats] if caveats else []),
    ]
