"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..dp import ModuleValidator

__all__ = ["ModuleValidator"]
