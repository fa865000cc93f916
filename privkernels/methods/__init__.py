"""Training methods: each is a config, which imports no torch, and in step.py a recipe."""

from ..training.config import RunConfig
from .advreg import AdvRegConfig
from .cmim import CMIMConfig
from .dpcap import DPCapConfig, SyntheticConfig, ViPConfig
from .dpsgd import DPSGDConfig
from .hamp import HampConfig
from .infoscissors import InfoScissorsConfig
from .kd import KDConfig
from .nasty import NastyConfig
from .pdsgd import PDSGDConfig
from .pkd import PKDConfig
from .plain import PlainConfig
from .selena import SelenaConfig
from .split import SplitConfig

CONFIGS: dict[str, type[RunConfig]] = {
    config.method: config
    for config in (
        PlainConfig,
        DPSGDConfig,
        DPCapConfig,
        PDSGDConfig,
        CMIMConfig,
        PKDConfig,
        InfoScissorsConfig,
        AdvRegConfig,
        SelenaConfig,
        HampConfig,
        KDConfig,
        NastyConfig,
        SplitConfig,
        ViPConfig,
        SyntheticConfig,
    )
}
