"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..dp import BatchMemoryManager
from ..integrations.opacus.sampling import wrap_data_loader

__all__ = ["BatchMemoryManager", "wrap_data_loader"]
