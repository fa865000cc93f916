"""Training methods: each is a config, which imports no torch, and a step."""

from ..training.config import TrainConfig
from .advreg import AdvRegConfig
from .dpsgd import DPSGDConfig
from .hamp import HampConfig
from .pdsgd import PDSGDConfig
from .plain import PlainConfig
from .selena import SelenaConfig

CONFIGS: dict[str, type[TrainConfig]] = {
    config.method: config
    for config in (
        PlainConfig,
        DPSGDConfig,
        PDSGDConfig,
        AdvRegConfig,
        SelenaConfig,
        HampConfig,
    )
}
