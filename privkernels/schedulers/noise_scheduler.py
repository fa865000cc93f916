"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..dp import ExponentialNoise, LambdaNoise, StepNoise

__all__ = ["ExponentialNoise", "LambdaNoise", "StepNoise"]
