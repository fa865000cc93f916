"""DP-SGD for the user's own training loop, under Opacus's names."""

from .accounting import get_epsilon, get_noise_multiplier
from .engine import PrivacyEngine
from .errors import PrivacyError
from .loader import BatchMemoryManager
from .per_example.rules import register_rule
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
from .verification import verify

__all__ = [
    "BatchMemoryManager",
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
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
