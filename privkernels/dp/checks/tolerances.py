"""How the checks tell a change from rounding. Each tolerance is a share of a size."""

import torch
from torch import Tensor

# The probe, on a tensor of the model. A kernel may be picked by the data, as for masks, and a GPU's
# backward pass adds terms in any order.
PROBE_DOUBLE, PROBE_SINGLE, PROBE_HALF = 1e-9, 2e-5, 2e-2
OTHER_BATCH_SIZE = 20  # times those, since it takes other kernels

# A replay, on a unit's gradient: for most units at once, and for a few whose ReLU or maximum may
# have tipped over.
MOST_SINGLE, FEW_SINGLE = 2e-4, 0.1
MOST_HALF, MOST_HALF_RESHAPED, FEW_HALF = 0.02, 0.1, 0.5
LEAST_GRADIENT = 1e-2  # of the clipping bound; a smaller gradient is measured as if it were this
MOST_GAIN = 30  # on a parameter whose gradient is small now, and may grow

# A packed row against the same row alone, on its losses and its gradient.
PACKED_SINGLE, PACKED_HALF = 1e-3, 0.1
OWN_LOSS = 1e-5  # the model's own loss against the cross-entropy of its logits

# A gradient in half precision, against the batch's size that it may have been multiplied by.
UNDIVIDED = 0.02

# Two replays of a CUDA graph, on the clipped sum. Attention adds half-precision terms in any order.
GRAPH = 0.02

# `verify`, on the clipped sum against float64.
VERIFY_DOUBLE, VERIFY_SINGLE, VERIFY_HALF = 1e-6, 1e-3, 5e-2


def change(before: Tensor, after: Tensor, size: Tensor, order: float = 2) -> Tensor:
    """How far each row has moved, as a share of `size`. Nothing has moved by a share of nothing."""
    distance = torch.linalg.vector_norm(before - after, order, dim=-1)
    return torch.where(distance == 0, 0, distance / size)
