from unittest.mock import MagicMock

import pytest
import torch

try:
    from hypothesis import assume, given
    from hypothesis import strategies as st
except ImportError:  # the GPU check runs where only pytest is installed
    assume = st = MagicMock()

    def given(**_):
        return lambda test: lambda: pytest.skip("needs hypothesis")


__all__ = ["assume", "given", "st"]

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "reversed", "stepped", "offset"]


def relaid(tensor, layout):
    """The same values with other strides, among NaNs that a stray read would pick up."""
    if layout == "reversed":
        order = list(reversed(range(tensor.ndim)))
        return tensor.clone().permute(order).contiguous().permute(order)
    if layout == "channels last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "contiguous" or tensor.ndim == 0:
        return tensor.clone()
    wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), torch.nan)
    view = wide[..., 1::2] if layout == "stepped" else wide[..., 1 : tensor.shape[-1] + 1]
    return view.copy_(tensor)


def assert_near(got, expected, tolerance):
    """Within `tolerance` of the largest expected value."""
    got, expected = got.detach().cpu().double(), torch.as_tensor(expected).detach().cpu().double()
    assert got.shape == expected.shape
    if expected.numel():
        error, size = (got - expected).abs().max().item(), expected.abs().max().item()
        assert error <= tolerance * size, f"off by {error:.3g} in {size:.3g}"


def accuracy(dtype):
    """Of a result that is kept in float32 or wider."""
    return 1e-12 if dtype == torch.float64 else 4e-6


def rounding(dtype):
    """Of a result that is stored in `dtype`."""
    return max(accuracy(dtype), torch.finfo(dtype).eps)
