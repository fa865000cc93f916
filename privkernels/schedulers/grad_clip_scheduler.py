"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..dp import ExponentialGradClip, LambdaGradClip, StepGradClip

__all__ = ["ExponentialGradClip", "LambdaGradClip", "StepGradClip"]
