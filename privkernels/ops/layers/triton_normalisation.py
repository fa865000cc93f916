"""Per-example gradients of normalisation layers, from x and g as [B, R, F]: the sum runs over R and
leaves the features F. A statistic covers one r (LayerNorm) or a group of features (GroupNorm)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import compute_type, launch, span, widened


@triton.jit
def _moments(
    x: tl.tensor, eps: tl.tensor, out: tl.tensor, sets: int, rows: int, cols: int,
    batch_stride: int, set_stride: int, row_stride: int, col_stride: int, TYPE: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:  # fmt: skip
    """out[b, set] = the mean and 1 / std of x[b, set], which is [rows, cols]."""
    program = tl.program_id(0).to(tl.int64)
    x += program // sets * batch_stride + program % sets * set_stride
    mean = tl.zeros((), TYPE)
    for power in tl.static_range(1 if CENTRE else 2, 3):
        total = tl.zeros((512,), TYPE)
        for step in range(tl.cdiv(rows * cols, 512)):
            k = span(step, 512)
            values = tl.load(x + k // cols * row_stride + k % cols * col_stride, k < rows * cols, 0)
            gaps = tl.where(k < rows * cols, widened(values, TYPE) - mean, 0)
            total += gaps if power == 1 else gaps * gaps
        average = tl.sum(total) / (rows * cols)
        if power == 1:
            mean = average
    tl.store(out + 2 * program, mean)
    tl.store(out + 2 * program + 1, 1 / tl.sqrt(average + tl.load(eps)))


@triton.jit
def _affine_grads(
    x: tl.tensor, g: tl.tensor, moments: tl.tensor, out: tl.tensor, rows: int, features: int,
    sets: int, xb: int, xr: int, xf: int, gb: int, gr: int, gf: int, TYPE: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:  # fmt: skip
    b, f = tl.program_id(0).to(tl.int64), span(tl.program_id(1), 32)
    weight, bias = tl.zeros((32, 32), TYPE), tl.zeros((32, 32), TYPE)
    for step in range(tl.cdiv(rows, 32)):
        r = span(step, 32)[:, None]
        inside = (r < rows) & (f[None, :] < features)
        own = tl.minimum(r if BY_ROW else f[None, :] // (features // sets), sets - 1)
        mean, inverse_std = (
            tl.load(moments + 2 * (b * sets + own)),
            tl.load(moments + 2 * (b * sets + own) + 1),
        )
        values = widened(tl.load(x + b * xb + r * xr + f[None, :] * xf, inside, 0), TYPE)
        grads = widened(tl.load(g + b * gb + r * gr + f[None, :] * gf, inside, 0), TYPE)
        weight += grads * ((values - mean) * inverse_std)
        bias += grads
    tl.store(out + b * features + f, tl.sum(weight, 0), f < features)
    tl.store(out + (tl.num_programs(0) + b) * features + f, tl.sum(bias, 0), f < features)


def _grads(x: Tensor, g: Tensor, sets: Tensor, eps: float, *, centre: bool, by_row: bool) -> Tensor:
    (batch, rows, features), kind = x.shape, compute_type(x, g)
    out = x.new_empty((2, batch, features), dtype=compute_dtype(x, g))
    moments = out.new_empty((*sets.shape[:2], 2))
    floor = torch.full((1,), eps, dtype=out.dtype, device=x.device)  # a float argument is 32 bits
    launch(
        _moments,
        (batch * sets.shape[1],),
        sets,
        floor,
        moments,
        *sets.shape[1:],
        *sets.stride(),
        kind,
        centre,
    )
    grid = (batch, triton.cdiv(features, 32))
    launch(
        _affine_grads,
        grid,
        x,
        g,
        moments,
        out,
        rows,
        features,
        sets.shape[1],
        *x.stride(),
        *g.stride(),
        kind,
        by_row,
    )
    return out


def layer_norm_grads(x: Tensor, g: Tensor, eps: float, centre: bool) -> Tensor:
    return _grads(x, g, x[:, :, None], eps, centre=centre, by_row=True)


def group_norm_grads(x: Tensor, g: Tensor, groups: int, eps: float) -> Tensor:
    return _grads(x.mT, g.mT, x.unflatten(1, (groups, -1)), eps, centre=True, by_row=False)
