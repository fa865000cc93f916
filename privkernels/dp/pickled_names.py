"""Lets pickle find what earlier releases named in the models and ledgers that users saved whole."""

import sys

from . import gradients
from .accounting import correlation
from .model import forward_wrapper

_MODULES = {
    "correlation": correlation,
    "stand_in": forward_wrapper,
    "per_example": gradients,
    "per_example.private_model": forward_wrapper,
}


def register() -> None:
    sys.modules.update({f"{__package__}.{name}": module for name, module in _MODULES.items()})
