"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..integrations.opacus.grad_sample import GradSampleModule

__all__ = ["GradSampleModule"]
