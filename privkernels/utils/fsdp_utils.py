"""Opacus's path to this name, so that a script needs only the package's name changed."""

from ..integrations.opacus.modules import FSDP2Wrapper

__all__ = ["FSDP2Wrapper"]
