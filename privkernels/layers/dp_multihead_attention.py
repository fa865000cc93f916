"""Opacus's path to this name, so that a script needs only the package's name changed."""

from torch import nn

DPMultiheadAttention = nn.MultiheadAttention

__all__ = ["DPMultiheadAttention"]
