"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..integrations.opacus.accountants import GaussianAccountant

__all__ = ["GaussianAccountant"]
