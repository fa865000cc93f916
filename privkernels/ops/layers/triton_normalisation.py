"""Per-example gradients of normalisation layers' weights and biases, as [2, B, features]."""

import struct

import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import ceil_div, launch, span, widened

ROWS, COLS = tl.constexpr(16), tl.constexpr(256)
# Each block of LayerNorm's features needs every token's moments. Beyond this many values in an
# example, working them out once is worth a launch of its own.
MOST_REPEATED = 2**18


def _bits(eps: float) -> int:
    """A float argument would be rounded to 32 bits."""
    return struct.unpack("q", struct.pack("d", eps))[0]


@triton.jit
def _inverse_root(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    floor = tl.cast(eps, tl.int64).to(tl.float64, bitcast=True)
    return 1 / tl.sqrt(variance + floor.to(variance.dtype))


@triton.jit
def _row_totals(
    rows: tl.tensor, inside: tl.tensor, width: tl.tensor, stride: tl.tensor, mean: tl.tensor,
    POWER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum along each row of (x - mean)^POWER; `rows` and `inside` are [ROWS, 1]."""
    total = tl.zeros((ROWS, COLS), mean.dtype)
    for step in range(tl.cdiv(width, COLS)):
        f = span(step, COLS)[None, :]
        values = widened(tl.load(rows + f * stride, inside & (f < width), 0), mean.dtype)
        gaps = tl.where(inside & (f < width), values - mean, 0)
        total += gaps if POWER == 1 else gaps * gaps
    return tl.sum(total, 1)[:, None]


@triton.jit
def _moments(
    rows: tl.tensor, inside: tl.tensor, width: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    centre: tl.tensor, TYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each row's mean and 1 / std."""
    mean = tl.zeros((ROWS, 1), TYPE)
    if centre != 0:
        mean = _row_totals(rows, inside, width, stride, mean, 1) / width
    return mean, _inverse_root(_row_totals(rows, inside, width, stride, mean, 2) / width, eps)


@triton.jit(do_not_specialize=["tokens", "eps", "centre"])
def _token_moments(
    x: tl.tensor, out: tl.tensor, tokens: tl.tensor, width: tl.tensor, xb: tl.tensor, xt: tl.tensor,
    xf: tl.tensor, eps: tl.tensor, centre: tl.tensor,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, ROWS)
    b, t = program // blocks, span(program % blocks, ROWS)[:, None]
    rows = x + b * xb + t * xt
    mean, scale = _moments(rows, t < tokens, width, xf, eps, centre, out.dtype.element_ty)
    tl.store(out + 2 * (b * tokens + t), mean, t < tokens)
    tl.store(out + 2 * (b * tokens + t) + 1, scale, t < tokens)


@triton.jit(do_not_specialize=["tokens", "eps", "centre"])
def _layer_norm_grads(
    x: tl.tensor, g: tl.tensor, moments: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    width: tl.tensor, xb: tl.tensor, xt: tl.tensor, xf: tl.tensor, gb: tl.tensor, gt: tl.tensor,
    gf: tl.tensor, eps: tl.tensor, centre: tl.tensor, TOKENS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = out.dtype.element_ty
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, FEATURES)
    b, f = program // blocks, span(program % blocks, FEATURES)
    weight, bias = tl.zeros((TOKENS, FEATURES), TYPE), tl.zeros((TOKENS, FEATURES), TYPE)
    for step in range(tl.cdiv(tokens, TOKENS)):
        t = span(step, TOKENS)[:, None]
        rows, inside = x + b * xb + t * xt, (t < tokens) & (f[None, :] < width)
        grads = widened(tl.load(g + b * gb + t * gt + f[None, :] * gf, inside, 0), TYPE)
        if moments is None:
            mean, scale = _moments(rows, t < tokens, width, xf, eps, centre, TYPE)
        else:
            mean = tl.load(moments + 2 * (b * tokens + t), t < tokens, 0)
            scale = tl.load(moments + 2 * (b * tokens + t) + 1, t < tokens, 0)
        values = widened(tl.load(rows + f[None, :] * xf, inside, 0), TYPE)
        weight += tl.where(inside, grads * ((values - mean) * scale), 0)
        bias += grads
    batch = tl.num_programs(0) // blocks
    tl.store(out + b * width + f, tl.sum(weight, 0), f < width)
    tl.store(out + (batch + b) * width + f, tl.sum(bias, 0), f < width)


@triton.jit(do_not_specialize=["groups", "channels", "eps"])
def _group_norm_grads(
    x: tl.tensor, g: tl.tensor, out: tl.tensor, groups: tl.tensor, channels: tl.tensor,
    cells: tl.tensor, xb: tl.tensor, xc: tl.tensor, xs: tl.tensor, gb: tl.tensor, gc: tl.tensor,
    gs: tl.tensor, eps: tl.tensor,
) -> None:  # fmt: skip
    """For one group, of `channels`, in one example."""
    TYPE: tl.constexpr = out.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    b, first = program // groups, program % groups * channels
    x, g = x + b * xb + first * xc, g + b * gb + first * gc
    mean = tl.zeros((), TYPE)
    for power in tl.static_range(1, 3):
        total = tl.zeros((), TYPE)
        for block in range(tl.cdiv(channels, ROWS)):
            c = span(block, ROWS)[:, None]
            total += tl.sum(_row_totals(x + c * xc, c < channels, cells, xs, mean, power))
        average = total / channels / cells
        if power == 1:
            mean = average
    scale = _inverse_root(average, eps)
    for block in range(tl.cdiv(channels, ROWS)):
        own = span(block, ROWS)
        weight, bias = tl.zeros((ROWS, COLS), TYPE), tl.zeros((ROWS, COLS), TYPE)
        for step in range(tl.cdiv(cells, COLS)):
            s = span(step, COLS)[None, :]
            inside = (own[:, None] < channels) & (s < cells)
            values = widened(tl.load(x + own[:, None] * xc + s * xs, inside, 0), TYPE)
            grads = widened(tl.load(g + own[:, None] * gc + s * gs, inside, 0), TYPE)
            weight += tl.where(inside, grads * ((values - mean) * scale), 0)
            bias += grads
        tl.store(out + program * channels + own, tl.sum(weight, 1), own < channels)
        tl.store(
            out + (tl.num_programs(0) + program) * channels + own, tl.sum(bias, 1), own < channels
        )


def layer_norm_grads(x: Tensor, g: Tensor, eps: float, centre: bool) -> Tensor:
    (batch, tokens, width), norm = x.shape, (_bits(eps), int(centre))
    out = x.new_empty((2, batch, width), dtype=compute_dtype(x, g))
    moments, tile = None, (ROWS.value, COLS.value)
    if tokens * width > MOST_REPEATED:
        moments, tile = out.new_empty((batch, tokens, 2)), (128, 32)
        grid = (batch * ceil_div(tokens, ROWS.value),)
        launch(_token_moments, grid, x, moments, tokens, width, *x.stride(), *norm, num_warps=8)
    arguments = x, g, moments, out, tokens, width, *x.stride(), *g.stride(), *norm, *tile
    launch(_layer_norm_grads, (batch * ceil_div(width, tile[1]),), *arguments, num_warps=8)
    return out


def group_norm_grads(x: Tensor, g: Tensor, groups: int, eps: float) -> Tensor:
    batch, channels, cells = x.shape
    out = x.new_empty((2, batch, channels), dtype=compute_dtype(x, g))
    arguments = x, g, out, groups, channels // groups, cells, *x.stride(), *g.stride(), _bits(eps)
    launch(_group_norm_grads, (batch * groups,), *arguments, num_warps=8)
    return out
