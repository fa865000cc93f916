"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..dp import get_noise_multiplier

__all__ = ["get_noise_multiplier"]
