"""The fused operations. Each takes float32, bfloat16, float16 or float64 with any strides."""

from .cka import MinibatchCKA, cka_matrix
from .clipping import clip_and_noise, clip_and_sum
from .club import club_categorical, club_gaussian
from .cmi import power_cmi
from .cross_entropy import linear_cross_entropy
from .layers import ghost_sq_norm
from .noise import add_noise_
from .plausibility import pairwise_sqdist, plausibility_log_ratios, plausible_count

__all__ = [
    "MinibatchCKA",
    "add_noise_",
    "cka_matrix",
    "clip_and_noise",
    "clip_and_sum",
    "club_categorical",
    "club_gaussian",
    "ghost_sq_norm",
    "linear_cross_entropy",
    "pairwise_sqdist",
    "plausibility_log_ratios",
    "plausible_count",
    "power_cmi",
]
