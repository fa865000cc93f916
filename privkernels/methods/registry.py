"""Each method's recipe, and training by it."""

from typing import Any

from torch import nn

from ..runtime.ranks import ALONE, Ranks
from ..training import setup
from ..training.captioned import Captioned
from ..training.config import LanguageConfig, RunConfig, TrainConfig, VisionConfig
from ..training.labelled import Labelled
from ..training.preparation import PreparedData
from ..training.run import run
from ..training.setup import Given, Setup
from ..training.trainer import Method
from ..training.written import Written, is_language
from .advreg import step as advreg
from .cmim import step as cmim
from .dpcap import PrivateVisionConfig, synthetic
from .dpcap import step as dpcap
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
    if isinstance(config, PrivateVisionConfig) and config.no_privacy:
        return dpcap.WITHOUT_PRIVACY
    return METHODS[config.method]


def prepare(
    config: RunConfig,
    given: Given | None = None,
    ranks: Ranks = ALONE,
    earlier: PreparedData | None = None,
) -> Setup:
    reader: setup.Reader
    given, manifest = given or Given(), earlier.manifest if earlier else None
    if isinstance(config, LanguageConfig) and is_language(config, given, manifest):
        reader = Written(config, given, manifest, ranks)
    elif isinstance(config, LanguageConfig) and config.quantize:
        raise ValueError("quantize needs the task language: a causal hf: model, and no labels")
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
    """Trains a model, and writes its run folder.

    A private method's guarantee covers every file outside private/. The column names, the schema,
    the initial weights and `test_data` count as public. Under torchrun, every rank makes the same
    call.

    Args:
        config: A method's settings, such as `DPSGDConfig(epsilon=3)`.
        model: A module to train in place, instead of the one that `config` names. For dpcap, the
            image encoder.
        data: A DataFrame, arrays (x, y) or a Dataset of such pairs; for language, a DataFrame or
            dicts; for captions, a Dataset of (image, captions).
        test_data: The test data, in any of those forms.
        teacher: A module, for the methods that distil.
        units: A person's id for each row of `data`.

    Returns:
        The contents of metrics.json, and the folder as `run`.

    Raises:
        ValueError: A setting or the data is wrong, or the folder is taken.
        PrivacyError: The model would void the guarantee.
    """
    given = Given(model, data, test_data, teacher, units)
    return run(method_of(config), config, lambda own, *rest: prepare(own, given, *rest))
