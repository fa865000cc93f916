"""Training methods: each is a config, which imports no torch, and a step."""

from .dpsgd import DPSGDConfig
from .plain import PlainConfig

CONFIGS = {config.method: config for config in (PlainConfig, DPSGDConfig)}
