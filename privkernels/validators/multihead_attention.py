"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..dp import ModuleValidator

fix, validate = ModuleValidator.fix, ModuleValidator.validate

__all__ = ["fix", "validate"]
