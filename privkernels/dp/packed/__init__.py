"""Per-example gradients of a causal language model whose rows lie end to end.

`weights.py` follows the trained weights through a pass, `terms.py` holds each unit's gradient,
`probe.py` checks on made-up rows that the model keeps rows apart, and `model.py` joins them.
"""

from .losses import NextTokenLosses
from .model import PackedModel

__all__ = ["NextTokenLosses", "PackedModel"]
