"""An embedding's norm: each id's first token adds up the rows of that id, in float64."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.triton_launch import ceil_div, launch, span, widened

SCAN, ROWS, COLS = tl.constexpr(512), tl.constexpr(8), tl.constexpr(512)


@triton.jit(do_not_specialize=["tokens", "id_example", "id_token"])
def _row_squares(
    ids: tl.tensor, g: tl.tensor, out: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    id_example: tl.tensor, id_token: tl.tensor, gb: tl.tensor, gt: tl.tensor, gf: tl.tensor,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    b, token, f = program // tokens, program % tokens, span(tl.program_id(1), COLS)[None, :]
    ids, g = ids + b * id_example, g + b * gb + f * gf
    own, first, last = tl.load(ids + token * id_token), token, token
    for block in range(tl.cdiv(tokens, SCAN)):
        k = span(block, SCAN)
        same = tl.where(tl.load(ids + k * id_token, k < tokens, -1) == own, k, token)
        first, last = tl.minimum(first, tl.min(same)), tl.maximum(last, tl.max(same))
    square = tl.zeros((), tl.float64)
    if (own >= 0) & (first == token):
        total = tl.zeros((ROWS, COLS), tl.float64)
        for step in range(tl.cdiv(last + 1 - token, ROWS)):
            t = token + span(step, ROWS)[:, None]
            wanted = tl.load(ids + t * id_token, t <= last, -1) == own
            total += widened(tl.load(g + t * gt, wanted & (f < width), 0), tl.float64)
        row = tl.sum(total, 0)
        square = tl.sum(row * row)
    tl.store(out + program * tl.num_programs(1) + tl.program_id(1), square)


def embedding_sq_norm(ids: Tensor, g: Tensor) -> Tensor:
    (batch, tokens, width), blocks = g.shape, ceil_div(g.shape[2], COLS.value)
    out = g.new_empty((batch, tokens * blocks), dtype=torch.float64)
    strides = *ids.stride(), *g.stride()
    launch(_row_squares, (batch * tokens, blocks), ids, g, out, tokens, width, *strides)
    return out.sum(1)
