"""A released import path."""

from .deploy.comparison import compare

__all__ = ["compare"]
