"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..integrations.opacus.grad_sample import make_functional

__all__ = ["make_functional"]
