"""Per-example gradients of normalisation layers' weights and biases, as [2, B, features]."""

import struct

import triton
import triton.language as tl
from torch import Tensor

from .._checks import new_result
from .._gpu.triton_launch import ceil_div, launch, span, widened

ROWS, COLS = tl.constexpr(16), tl.constexpr(256)
# LayerNorm's rows are read once if they are no wider than this. A wider one's moments come first.
WIDEST = 4096
PART = tl.constexpr(16)  # tokens for each program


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


@triton.jit(do_not_specialize=["tokens", "eps", "centre"])
def _whole_row_grads(
    x: tl.tensor, g: tl.tensor, out: tl.tensor, tokens: tl.tensor, width: tl.tensor, xb: tl.tensor,
    xt: tl.tensor, xf: tl.tensor, gb: tl.tensor, gt: tl.tensor, gf: tl.tensor, eps: tl.tensor,
    centre: tl.tensor, TOKENS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """out[2, example, part, features], for one part of an example's tokens."""
    TYPE: tl.constexpr = out.dtype.element_ty
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, PART)
    b, first, f = program // parts, program % parts * PART, span(0, FEATURES)
    weight, bias = tl.zeros((TOKENS, FEATURES), TYPE), tl.zeros((TOKENS, FEATURES), TYPE)
    for step in range(tl.cdiv(tl.minimum(tokens - first, PART), TOKENS)):
        t = first + span(step, TOKENS)[:, None]
        inside = (t < tokens) & (f[None, :] < width)
        gaps = widened(tl.load(x + b * xb + t * xt + f[None, :] * xf, inside, 0), TYPE)
        grads = widened(tl.load(g + b * gb + t * gt + f[None, :] * gf, inside, 0), TYPE)
        if centre != 0:
            gaps = tl.where(inside, gaps - tl.sum(gaps, 1)[:, None] / width, 0)
        scale = _inverse_root(tl.sum(gaps * gaps, 1)[:, None] / width, eps)
        weight += tl.where(inside, grads * (gaps * scale), 0)
        bias += grads
    tl.store(out + program * width + f, tl.sum(weight, 0), f < width)
    tl.store(out + (tl.num_programs(0) + program) * width + f, tl.sum(bias, 0), f < width)


@triton.jit(do_not_specialize=["tokens", "eps", "centre"])
def _token_moments(
    x: tl.tensor, out: tl.tensor, tokens: tl.tensor, width: tl.tensor, xb: tl.tensor, xt: tl.tensor,
    xf: tl.tensor, eps: tl.tensor, centre: tl.tensor,
) -> None:  # fmt: skip
    """Each row's mean and 1 / std."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, ROWS)
    b, t = program // blocks, span(program % blocks, ROWS)[:, None]
    rows, mean = x + b * xb + t * xt, tl.zeros((ROWS, 1), out.dtype.element_ty)
    if centre != 0:
        mean = _row_totals(rows, t < tokens, width, xf, mean, 1) / width
    scale = _inverse_root(_row_totals(rows, t < tokens, width, xf, mean, 2) / width, eps)
    tl.store(out + 2 * (b * tokens + t), mean, t < tokens)
    tl.store(out + 2 * (b * tokens + t) + 1, scale, t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _wide_row_grads(
    x: tl.tensor, g: tl.tensor, moments: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    width: tl.tensor, xb: tl.tensor, xt: tl.tensor, xf: tl.tensor, gb: tl.tensor, gt: tl.tensor,
    gf: tl.tensor,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = out.dtype.element_ty
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLS)
    b, f = program // blocks, span(program % blocks, COLS)
    weight, bias = tl.zeros((ROWS, COLS), TYPE), tl.zeros((ROWS, COLS), TYPE)
    for step in range(tl.cdiv(tokens, ROWS)):
        t = span(step, ROWS)[:, None]
        inside = (t < tokens) & (f[None, :] < width)
        grads = widened(tl.load(g + b * gb + t * gt + f[None, :] * gf, inside, 0), TYPE)
        mean = tl.load(moments + 2 * (b * tokens + t), t < tokens, 0)
        scale = tl.load(moments + 2 * (b * tokens + t) + 1, t < tokens, 0)
        values = widened(tl.load(x + b * xb + t * xt + f[None, :] * xf, inside, 0), TYPE)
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
    shapes = tokens, width, *x.stride(), *g.stride()
    if width <= WIDEST:
        parts, features = ceil_div(tokens, PART.value), max(256, 1 << (width - 1).bit_length())
        out, tile = new_result((2, batch, parts, width), x, g), (4096 // features, features)
        arguments = x, g, out, *shapes, *norm, *tile
        launch(_whole_row_grads, (batch * parts,), *arguments, num_warps=8, maxnreg=255)
        return out[:, :, 0] if parts == 1 else out.sum(2)
    out = new_result((2, batch, width), x, g)
    moments, grid = out.new_empty((batch, tokens, 2)), (batch * ceil_div(tokens, ROWS.value),)
    launch(_token_moments, grid, x, moments, tokens, width, *x.stride(), *norm, num_warps=8)
    grid = (batch * ceil_div(width, COLS.value),)
    launch(_wide_row_grads, grid, x, g, moments, out, *shapes, num_warps=8)
    return out


def group_norm_grads(x: Tensor, g: Tensor, groups: int, eps: float) -> Tensor:
    batch, channels, cells = x.shape
    out = new_result((2, batch, channels), x, g)
    arguments = x, g, out, groups, channels // groups, cells, *x.stride(), *g.stride(), _bits(eps)
    launch(_group_norm_grads, (batch * groups,), *arguments, num_warps=8)
    return out
