"""Differential privacy for Lightning, under Opacus's path too."""

from .integrations.lightning import PrivacyCallback
from .integrations.opacus.lightning import DPLightningDataModule

__all__ = ["DPLightningDataModule", "PrivacyCallback"]
