"""Fused kernels and trainers for private machine learning in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "BatchMemoryManager",
    "DPSGDConfig",
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
    "NoiseStream",
    "PlainConfig",
    "PrivacyEngine",
    "PrivacyError",
    "StepGradClip",
    "StepNoise",
    "evaluate",
    "get_epsilon",
    "get_noise_multiplier",
    "ops",
    "register_rule",
    "train",
    "verify",
]

if TYPE_CHECKING:
    from . import ops
    from .dp import (
        BatchMemoryManager,
        ExponentialGradClip,
        ExponentialNoise,
        LambdaGradClip,
        LambdaNoise,
        ModuleValidator,
        PrivacyEngine,
        PrivacyError,
        StepGradClip,
        StepNoise,
        get_epsilon,
        get_noise_multiplier,
        register_rule,
        verify,
    )
    from .methods import DPSGDConfig, PlainConfig
    from .ops.noise import NoiseStream
    from .training.evaluation import evaluate
    from .training.loop import train

_HOMES = {
    "NoiseStream": ".ops.noise",
    "DPSGDConfig": ".methods",
    "PlainConfig": ".methods",
    "train": ".training.loop",
    "evaluate": ".training.evaluation",
}


def __getattr__(name: str) -> Any:
    # Loaded on use, so that the command line answers --help without importing torch.
    if name in ("ops", "dp"):
        return importlib.import_module(f".{name}", __name__)
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, ".dp"), __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
