"""A released import path."""

from .deploy.export import export_split

__all__ = ["export_split"]
