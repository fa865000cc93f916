"""DP-SGD for the user's own training loop, under Opacus's names."""

from . import pickled_names
from .accounting.calculators import get_epsilon, get_noise_multiplier
from .checks.verify import verify
from .engine import PrivacyEngine
from .errors import PrivacyError
from .gradients.rules import register_rule
from .loader import BatchMemoryManager
from .packed import NextTokenLosses
from .schedulers import (
    ExponentialGradClip,
    ExponentialNoise,
    LambdaGradClip,
    LambdaNoise,
    StepGradClip,
    StepNoise,
)
from .step import PrivateStep
from .validator import ModuleValidator, freeze_batch_norm

pickled_names.register()

__all__ = [
    "BatchMemoryManager",
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
    "NextTokenLosses",
    "PrivacyEngine",
    "PrivacyError",
    "PrivateStep",
    "StepGradClip",
    "StepNoise",
    "freeze_batch_norm",
    "get_epsilon",
    "get_noise_multiplier",
    "register_rule",
    "verify",
]
