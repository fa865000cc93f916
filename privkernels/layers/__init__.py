"""Opacus's path to these names, so that a script needs only the package's name changed."""

from torch import nn

from ..integrations.opacus.modules import DPRNN

DPGRU = nn.GRU
DPLSTM = nn.LSTM
DPMultiheadAttention = nn.MultiheadAttention

__all__ = ["DPGRU", "DPLSTM", "DPRNN", "DPMultiheadAttention"]
