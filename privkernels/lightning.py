"""Differential privacy for Lightning, under Opacus's path too."""

try:
    from .integrations.lightning import PrivacyCallback
    from .integrations.opacus.lightning import DPLightningDataModule
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'privkernels[lightning]'") from error

__all__ = ["DPLightningDataModule", "PrivacyCallback"]
