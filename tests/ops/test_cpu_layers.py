"""The CPU's own kernels for weighted products and dropout, under each instruction set."""

import pytest
import torch

from privkernels.ops import _native
from privkernels.ops.layers import cpu, reference
from privkernels.ops.layers.weights import Weights


@pytest.fixture(params=_native.instruction_sets(), autouse=True)
def _each_instruction_set(request):
    with _native.using(request.param), torch.device("cpu"):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_products_across_blocks_are_the_same_on_any_threads(threads, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "LARGE_PRODUCT", 2**40)
    shapes = [(61, 301, 263), (1, 13, 517), (130, 1, 1), (3, 24, 64)]
    pairs = [(torch.randn(5, t, p), torch.randn(5, d, t).mT) for t, p, d in shapes]
    pairs = [(left.to(dtype), right.to(dtype)) for left, right in [*pairs, pairs[0][:1] * 2]]
    factors = torch.tensor([0.3, 0, 1, 1e-3, 0.7])
    expected = [torch.einsum("b,btp,btd->pd", *(t.double() for t in (factors, *p))) for p in pairs]
    for left, _ in pairs:
        left[1] = torch.nan
    found = []
    for count in (1, 3):
        threads(count)
        found.append(cpu.outer_sums(pairs, Weights(factors, None)))
    for one, three, truth in zip(*found, expected, strict=True):
        assert torch.equal(one, three)
        assert (one - truth).norm() <= (1e-14 if dtype == torch.float64 else 1e-6) * truth.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_dropout_mask_is_the_key_streams(dtype):
    key, like = torch.tensor([5, -6, 7, 8, 9]), torch.empty(131, 307, dtype=dtype).T
    mask = cpu.dropout_mask(key, 0.25, like)
    assert torch.equal(mask, reference.dropout_mask(key, 0.25, like))
    assert mask.unique().tolist() == torch.tensor([0, 4 / 3], dtype=dtype).tolist()
    assert (mask == 0).double().mean().item() == pytest.approx(0.25, abs=0.01)
