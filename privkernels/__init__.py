"""Fused kernels and trainers for private machine learning in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "PDSGD",
    "AdvRegConfig",
    "BatchMemoryManager",
    "DPSGDConfig",
    "ExponentialGradClip",
    "ExponentialNoise",
    "HampConfig",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
    "NoiseStream",
    "PDSGDConfig",
    "PlainConfig",
    "PrivacyEngine",
    "PrivacyError",
    "SelenaConfig",
    "StepGradClip",
    "StepNoise",
    "audit_deniability",
    "audit_membership",
    "audit_model_membership",
    "evaluate",
    "get_epsilon",
    "get_noise_multiplier",
    "ops",
    "register_rule",
    "train",
    "tune_pdsgd",
    "verify",
]

if TYPE_CHECKING:
    from . import ops
    from .audit.membership import audit_membership, audit_model_membership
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
    from .evaluation import evaluate
    from .methods import (
        AdvRegConfig,
        DPSGDConfig,
        HampConfig,
        PDSGDConfig,
        PlainConfig,
        SelenaConfig,
    )
    from .methods.pdsgd.optimizer import PDSGD
    from .methods.pdsgd.replay import audit_deniability
    from .methods.pdsgd.search import tune_pdsgd
    from .ops.noise import NoiseStream
    from .training.loop import train

_HOMES = {
    "NoiseStream": ".ops.noise",
    "evaluate": ".evaluation",
    "train": ".training.loop",
    "PDSGD": ".methods.pdsgd.optimizer",
    "audit_deniability": ".methods.pdsgd.replay",
    "tune_pdsgd": ".methods.pdsgd.search",
    "audit_membership": ".audit.membership",
    "audit_model_membership": ".audit.membership",
}


def __getattr__(name: str) -> Any:
    # Loaded on use, so that the command line answers --help without importing torch.
    if name in ("dp", "ops"):
        return importlib.import_module(f".{name}", __name__)
    if name in __all__:
        home = _HOMES.get(name, ".methods" if name.endswith("Config") else ".dp")
        return getattr(importlib.import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
