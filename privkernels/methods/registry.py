"""Each method's recipe, and training by it."""

from typing import Any

from torch import nn

from ..runtime.ranks import ALONE, Ranks
from ..training import setup
from ..training.captioned import Captioned
from ..training.config import AnyTaskConfig, RunConfig, TrainConfig, VisionConfig
from ..training.labelled import Labelled
from ..training.preparation import Prepared
from ..training.run import run
from ..training.setup import Given, Setup
from ..training.trainer import Method
from ..training.written import Written, is_language
from .advreg import step as advreg
from .cmim import step as cmim
from .dpcap import step as dpcap
from .dpcap import synthetic
from .dpsgd import step as dpsgd
from .hamp import step as hamp
from .infoscissors import step as infoscissors
from .kd import step as kd
from .nasty import step as nasty
from .pdsgd import step as pdsgd
from .pkd import step as pkd
from .plain import step as plain
from .selena import step as selena
from .split import step as split

METHODS: dict[str, Method] = {
    "plain": plain.METHOD,
    "dpsgd": dpsgd.METHOD,
    "dpcap": dpcap.METHOD,
    "pdsgd": pdsgd.METHOD,
    "cmim": cmim.METHOD,
    "pkd": pkd.METHOD,
    "infoscissors": infoscissors.METHOD,
    "advreg": advreg.METHOD,
    "selena": selena.METHOD,
    "hamp": hamp.METHOD,
    "kd": kd.METHOD,
    "nasty": nasty.METHOD,
    "split": split.METHOD,
    "vip": dpcap.METHOD,
    "synthetic": synthetic.METHOD,
}


def method_of(config: RunConfig) -> Method:
    return dpcap.WITHOUT_PRIVACY if getattr(config, "no_privacy", False) else METHODS[config.method]


def prepare(
    config: RunConfig,
    given: Given | None = None,
    ranks: Ranks = ALONE,
    earlier: Prepared | None = None,
) -> Setup:
    reader: setup.Reader
    given, manifest = given or Given(), earlier.manifest if earlier else None
    if isinstance(config, AnyTaskConfig) and is_language(config, given, manifest):
        reader = Written(config, given, manifest, ranks)
    elif isinstance(config, TrainConfig):
        reader = Labelled(config, given, manifest)
    else:
        assert isinstance(config, VisionConfig)
        reader = Captioned(config, given, ranks)
    return setup.prepare(method_of(config), reader, ranks, earlier)


def train(
    config: RunConfig,
    *,
    model: nn.Module | None = None,
    data: Any = None,
    test_data: Any = None,
    teacher: nn.Module | None = None,
    units: Any = None,
) -> dict[str, Any]:
    """Trains a model, writes its run folder, and returns the metrics with the folder as "run".

    `model` is trained in place. `data` and `test_data` are each a DataFrame, a tuple of arrays
    (x, y), or a Dataset of such pairs; for language, a DataFrame or records that are dicts. Each,
    and `teacher`, takes the place of the setting with its name. `units` has a person's id for each
    row of `data`. Under torchrun, every rank makes the same call.
    """
    given = Given(model, data, test_data, teacher, units)
    return run(method_of(config), config, lambda own, *rest: prepare(own, given, *rest))
