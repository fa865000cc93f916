"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..dp import ModuleValidator
from ..integrations.opacus.modules import register_module_fixer, register_module_validator

__all__ = ["ModuleValidator", "register_module_fixer", "register_module_validator"]
